"""Makes the files here: llama.cpp's converter, as llama-cpp-python 0.3.38 ships it, on the models of originals.py.

    python -m tests.models.gguf.samples.convert LLAMA_CPP_SOURCE [NAME...]

The vocabulary step is left out, to keep them small. No test runs this.
"""

import importlib
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from tests.models.gguf.originals import ORIGINALS, QUANTIZED, write_original


def as_published(name, config):
    """The converter knows these families only as their authors saved them, which transformers no longer does."""
    if name.startswith("granitehybrid"):
        kinds = {"linear_attention": "mamba", "full_attention": "attention"}
        return config | {"layer_types": [kinds[kind] for kind in config["layer_types"]]}
    if name == "nemotron_h":
        experts = ("num_experts_per_tok", "layers_block_type", "n_routed_experts", "n_group", "topk_group")
        dense = {key: value for key, value in config.items() if key not in experts}
        return dense | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3}
    return config


def convert(name, folder, file, file_type):
    conversion, base = importlib.import_module("conversion"), importlib.import_module("conversion.base")
    text = json.dumps(as_published(name, base.ModelBase.load_hparams(folder, False)))
    (folder / "config.json").write_text(text)
    # Gemma's converter cuts the embedding to the tokenizer's length.
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 999}, "added_tokens": []}))
    with patch.object(base.ModelBase, "load_hparams", staticmethod(lambda *_, **__: json.loads(text))):
        kind = conversion.get_model_class(base.get_model_architecture(json.loads(text), base.ModelType.TEXT))
        fusing = dict.fromkeys(("fuse_qkv", "fuse_gate_up_exps"), name.endswith("fused"))
        model = kind(folder, base.gguf.LlamaFileType[file_type], file, eager=True, model_name=name, **fusing)
        model.set_vocab = getattr(model, "impl", model).set_vocab = lambda: None
        with torch.inference_mode():
            model.write()


if __name__ == "__main__":
    sys.path[:0] = sys.argv[1], f"{sys.argv[1]}/gguf-py"
    for name in sys.argv[2:] or ORIGINALS:
        forms = [("", "MOSTLY_F16", {}), *([("-Q8_0", "MOSTLY_Q8_0", QUANTIZED[name])] if name in QUANTIZED else [])]
        for ending, file_type, changes in forms:
            with TemporaryDirectory() as scratch:
                folder = write_original(name, Path(scratch, "original"), **changes)
                convert(name, folder, Path(__file__).with_name(f"{name}{ending}.gguf"), file_type)
