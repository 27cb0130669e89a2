import json

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvell.errors import ModelError, RequestError
from kvell.text import Tokenizer
from tests.support.models import small_model_folder

TEXTS = [
    "",
    "the cat",
    " the  cat\r\n\tat 12345.",
    "a    1,  22",
    "🦊鬱 naïve e\u0301",
    "<|im_start|>user\nthe<|im_end|> the</s>the<s> cat",
]


def assert_same_ids(ours, oracle):
    for text in TEXTS:
        for special in (True, False):
            ids = ours.encode(text, special)
            assert ids == oracle.encode(text, add_special_tokens=special), text
            assert ours.decode(ids, special) == oracle.decode(ids, skip_special_tokens=special), text
    assert (ours.eos_token_id, ours.vocab_size) == (oracle.eos_token_id, len(oracle))


def test_byte_level_equals_transformers(byte_level):
    # AutoTokenizer would swap in GPT-2's rules for splitting digits, which are not those the model was trained with.
    assert_same_ids(byte_level, PreTrainedTokenizerFast.from_pretrained(small_model_folder()))


def test_sentencepiece_equals_transformers(sentencepiece, sentencepiece_folder):
    assert_same_ids(sentencepiece, AutoTokenizer.from_pretrained(sentencepiece_folder))


def test_tokens_declared_only_in_the_config_are_added(folder, sentencepiece):
    path = folder / "tokenizer_config.json"
    texts = {0: "<unk>", 1: "<s>", 2: "</s>", sentencepiece.vocab_size: "<|im_end|>"}
    added = {token: {"content": text, "special": True, "normalized": False} for token, text in texts.items()}
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": added, "eos_token": "<|im_end|>"})
    )
    tokenizer = Tokenizer(folder)
    assert tokenizer.eos_token_id == sentencepiece.vocab_size
    assert_same_ids(tokenizer, AutoTokenizer.from_pretrained(folder))


def test_every_byte_level_token_has_its_bytes(byte_level):
    for token in range(byte_level.vocab_size):
        assert byte_level.token_bytes(token).decode(errors="replace") == byte_level.decode([token], False)
    assert b"".join(map(byte_level.token_bytes, byte_level.encode("🦊鬱"))) == "🦊鬱".encode()
    assert byte_level.token_bytes(byte_level.vocab_size + 5) == b""


def test_sentencepiece_bytes_keep_spaces_and_fall_back(sentencepiece):
    pieces = [sentencepiece.token_bytes(token) for token in sentencepiece.encode("the caté")]
    assert pieces == [b"<s>", b" the", b" cat", b"\xc3", b"\xa9"]


def test_offsets_point_into_the_given_text(byte_level, sentencepiece):
    assert sentencepiece.offsets("the caté a") == [0, 0, 3, 7, 7, 8]
    assert byte_level.offsets("Hello big<|im_end|> world") == [0, 5, 9, 19]


def test_saved_truncation_and_padding_are_ignored(folder, sentencepiece):
    path = str(folder / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.enable_truncation(2)
    backend.enable_padding(length=40)
    backend.save(path)
    assert Tokenizer(folder).encode("the cat the cat") == sentencepiece.encode("the cat the cat")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(folder, sentencepiece, encoding):
    for path in folder.iterdir():
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert Tokenizer(folder).encode("the</s>cat") == sentencepiece.encode("the</s>cat")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", b""),
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n"),
        ("tokenizer.json", b'{"a": "\xe9"}'),
        ("tokenizer_config.json", b'{"a":\n'),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"x": 1}}'),
    ],
)
def test_a_broken_file_is_named_in_one_line(folder, name, content):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(ModelError, match=name) as caught:
        Tokenizer(folder)
    assert "\n" not in str(caught.value)


def test_a_lone_surrogate_is_refused(byte_level):
    with pytest.raises(RequestError, match="U\\+D83E at character 2"):
        byte_level.encode("ab\ud83e")


@pytest.mark.parametrize("unit", ["word ", "a", " ", "\x04"])
def test_a_huge_text_is_refused(byte_level, unit):
    with pytest.raises(RequestError, match=r"5000000 characters.* 256 tokens"):
        byte_level.encode(unit * (5_000_000 // len(unit)), limit=256)


def test_a_long_text_that_fits_is_unchanged_by_the_limit(byte_level):
    text = " internationally" * 5000
    ids = byte_level.encode(text)
    assert byte_level.encode(text, limit=len(ids)) == ids
