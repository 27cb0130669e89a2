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
    for_grammars = tokenizers.Tokenizer.from_str(ours.to_json())
    assert json.loads(for_grammars.to_str()) == json.loads(ours._backend.to_str())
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


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def metaspace(scheme):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}


CONVERSIONS = {
    "prepend": {},
    "replace": {"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}},
    "first": {"normalizer": None, "pre_tokenizer": metaspace("first")},
    "always": {"normalizer": None, "pre_tokenizer": metaspace("always")},
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("model_type", ["llama", "mistral", "mixtral", "granite"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str)
def test_old_conversions_put_spaces_where_transformers_does(folder, conversion, model_type, settings):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["123"])  # matched after normalising
    backend.save(str(folder / "tokenizer.json"))
    update(folder / "tokenizer.json", **CONVERSIONS[conversion])
    update(folder / "config.json", model_type=model_type)
    (folder / "tokenizer_config.json").unlink()
    update(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", eos_token="</s>", **settings)
    assert_same_ids(Tokenizer(folder), AutoTokenizer.from_pretrained(folder))


ENDS = ["<|im_start|>", "<|im_end|>"]


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens.json": {ENDS[1]: 273, ENDS[0]: 274}, "tokenizer_config.json": {"eos_token": ENDS[1]}},
        {"tokenizer_config.json": {"additional_special_tokens": ENDS}},
        {"tokenizer_config.json": {"extra_special_tokens": [*ENDS, "cat"]}},
        {"tokenizer_config.json": {"pad_token": ENDS[0], "eos_token": ENDS[1]}},
        {"special_tokens_map.json": {"additional_special_tokens": ENDS}},
        {"tokenizer_config.json": {"added_tokens_decoder": {2: {"content": "</s>", "rstrip": True, "special": True}}}},
    ],
    ids=str,
)
def test_tokens_that_only_one_file_mentions(folder, files, caplog):
    for name, changes in files.items():
        update(folder / name, **changes)
    ours, oracle = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert_same_ids(ours, oracle)
    assert ours.encode("a</s> the") == oracle.encode("a</s> the")
    assert "both files" not in caplog.text


def test_leftovers_add_no_token_that_the_model_lacks(folder, sentencepiece):
    update(folder / "tokenizer_config.json", pad_token="[PAD]")
    update(folder / "added_tokens.json", **{"<old>": 2, "[PAD]": sentencepiece.vocab_size})
    assert Tokenizer(folder, sentencepiece.vocab_size).encode("[PAD]<old>") == sentencepiece.encode("[PAD]<old>")


def test_a_token_renamed_in_one_file_only_is_reported(folder, caplog):
    update(folder / "tokenizer_config.json", added_tokens_decoder={0: {"content": "<tool>"}})
    Tokenizer(folder)
    assert "gives '<tool>' the id 0, but tokenizer.json makes it 273" in caplog.text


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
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
