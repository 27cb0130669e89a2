import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, normalizers, processors

from kvell.text import Tokenizer
from tests.support.models import small_model_folder


@pytest.fixture(scope="session")
def byte_level() -> Tokenizer:
    return Tokenizer(small_model_folder())


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory) -> Path:
    """A tokenizer laid out as Llama 2's, with a few words and byte fallback."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁"), ("a", "t"), ("▁", "c"), ("▁c", "at")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theac", *map("".join, merges)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def sentencepiece(sentencepiece_folder) -> Tokenizer:
    return Tokenizer(sentencepiece_folder)


@pytest.fixture
def folder(sentencepiece_folder, tmp_path) -> Path:
    """A copy that the test may change."""
    return shutil.copytree(sentencepiece_folder, tmp_path / "model")
