"""Edited copies of the samples, written by the gguf package."""

import json
from pathlib import Path

import gguf
import numpy as np

from tests.support.models import _CHAT_TEMPLATE, _byte_tokenizer

SAMPLES = Path(__file__).with_name("samples")


def read(name):
    """The metadata and the tensors of a sample."""
    reader = gguf.GGUFReader(SAMPLES / f"{name}.gguf")
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def write(path, metadata, tensors, **splitting):
    """A None is left out. A tensor may be a pair of values and the type to quantise them to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **splitting)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, gguf.quantize(*tensor), raw_dtype=tensor[1])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(path, name="llama", keys=None, tensors=None, **splitting):
    metadata, stored = read(name)
    return write(path, metadata | (keys or {}), stored | (tensors or {}), **splitting)


def whole_model(path, keys=None, seed=0, **splitting):
    """With the tokenizer and template of `write_tiny_model`."""
    model = json.loads(_byte_tokenizer(320).to_str())["model"]
    vocabulary = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(model["vocab"], key=model["vocab"].get),
        "tokenizer.ggml.token_type": [3] * 3 + [1] * 317,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": _CHAT_TEMPLATE,
    }
    tables = np.random.default_rng(seed).standard_normal((2, 320, 16), np.float32)
    tensors = dict(zip(("token_embd.weight", "output.weight"), tables, strict=True))
    return edited(path, "llama", vocabulary | (keys or {}), tensors, **splitting)
