"""The tokenizer and the template of a GGUF file, against those of the folder that it was made from."""

import json
import random

import gguf
import numpy as np
import pytest
import tokenizers
from gguf import TokenType
from tokenizers.pre_tokenizers import Split
from transformers import GemmaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from kvell.errors import ModelError, RequestError
from kvell.models.gguf.file import read_header
from kvell.models.gguf.merges import derive_merges
from kvell.models.gguf.vocabulary import end_token_ids
from kvell.sampling.matcher import Matchers
from kvell.text import ChatTemplate, Tokenizer
from tests.support.models import small_model_folder

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
TINY = {"model": "gpt2", "pre": "gpt-2", "tokens": [*BYTES, "ab"], "token_type": [1] * 257, "merges": ["a b"]}
CHAT = [{"role": "user", "content": "the cat"}]
PIECES = [" ", "   ", "\n", "\r\n", "\t", "the", " cat", "a", "'s", "'LL", "camelCase", "7", "12345", "½", "...", "/"]
PIECES += ["中文", "한국어", "café", "e\u0301", "हिन्दी", "🦙", "\u00a0"]


def write(path, fields, architecture="llama", template=None):
    writer = gguf.GGUFWriter(path, architecture)
    for name, value in fields.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.ggml.{name}", value, gguf.GGUFValueType.get_type(value))
    if template:
        writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def fields_of(folder):
    """As llama.cpp's converter gives them."""
    document = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(document["model"]["vocab"], key=document["model"]["vocab"].get)
    added = {entry["content"] for entry in document["added_tokens"]}
    types = [3 if text in added else 6 if text.startswith("<0x") else 1 for text in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in document["model"]["merges"]]
    return {"tokens": tokens, "token_type": types, "merges": merges, "bos_token_id": 1, "eos_token_id": 2}


def extended(fields, types):
    return fields | {"tokens": fields["tokens"] + [*types], "token_type": fields["token_type"] + [*types.values()]}


def texts(*markers):
    rng = random.Random(0)
    for _ in range(400):
        yield "".join(rng.choices([*PIECES, *markers, chr(rng.randrange(1, 0xD000))], k=rng.randrange(12)))


def first_mask(tokenizer):
    matchers = Matchers()
    matchers.load(tokenizer.to_json(), tokenizer.vocab_size + 8, [tokenizer.eos_token_id])
    return matchers.compile(json.dumps({"regex": " ?[a-z<]+"}))


def assert_same(ours, oracle, prompts):
    assert (ours.vocab_size, ours.eos_token_id) == (oracle.vocab_size, oracle.eos_token_id)
    assert (ours.added_ids, ours.special_ids) == (oracle.added_ids, oracle.special_ids)
    assert first_mask(ours) == first_mask(oracle)
    for text in prompts:
        ids = oracle.encode(text)
        assert (ours.encode(text), ours.decode(ids)) == (ids, oracle.decode(ids)), text
        assert ours.offsets(text) == oracle.offsets(text), text


@pytest.fixture(scope="module")
def smollm():
    return fields_of(small_model_folder()) | {"model": "gpt2", "pre": "smollm"}


@pytest.fixture
def scored(sentencepiece_folder):
    fields = fields_of(sentencepiece_folder)
    return fields | {"model": "llama", "merges": None, "scores": [-float(at) for at in range(len(fields["tokens"]))]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sha256-blob"


def test_byte_level_equals_its_folder(path, smollm, byte_level):
    settings = json.loads((small_model_folder() / "tokenizer_config.json").read_text())
    write(path, smollm, template=settings["chat_template"])
    assert_same(Tokenizer(path), byte_level, texts("<|im_end|>", "<repo_name>"))
    assert ChatTemplate(path).render(CHAT) == ChatTemplate(small_model_folder()).render(CHAT)


@pytest.mark.parametrize("scores_lost", [False, True])
@pytest.mark.parametrize("prefixed", [None, False])
def test_sentencepiece_equals_its_folder(path, scored, folder, prefixed, scores_lost):
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"legacy": True, "add_prefix_space": prefixed}))
    scores = [-1000.0] * len(scored["tokens"]) if scores_lost else scored["scores"]
    write(path, scored | {"add_space_prefix": prefixed, "scores": scores})
    # Runs of spaces merge last without scores, which this vocabulary does not do.
    assert_same(Tokenizer(path), Tokenizer(folder), [t for t in texts("</s>") if not (scores_lost and "  " in t)])


def test_gemma_4_equals_transformers(path, sentencepiece_folder):
    fields = fields_of(sentencepiece_folder) | {"model": "gemma4", "add_bos_token": False}
    vocabulary = {text: token for token, text in enumerate(fields["tokens"])}
    oracle = GemmaTokenizer(vocabulary, [tuple(merge.split()) for merge in fields["merges"]])
    ours = Tokenizer(write(path, extended(fields, {"<|tool_call>": 4, "<table>": 4})))
    for text in texts():
        assert ours.encode(text) == [1, *oracle.encode(text, add_special_tokens=False)], text
    assert ours.decode(ours.encode(" a<|tool_call><table>")) == " a<table>"


def pieces_of(path, pre, architecture="llama"):
    """How the tokenizer of such a file cuts a text before BPE."""
    backend = tokenizers.Tokenizer.from_str(Tokenizer(write(path, TINY | {"pre": pre}, architecture)).to_json())
    return lambda text: cut(backend, text)


def cut(backend, text):
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    return [text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize(("pre", "original"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)])
def test_qwen_cuts_text_as_transformers_does(path, pre, original):
    ours, oracle = pieces_of(path, pre), original().backend_tokenizer
    for text in texts():
        assert ours(text) == cut(oracle, text), text


def test_llama_3_cuts_text_as_transformers_does(path):
    ours, oracle = pieces_of(path, "llama-bpe"), Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    for text in texts():
        assert ours(text) == [piece for piece, _ in oracle.pre_tokenize_str(text)], text


@pytest.mark.parametrize(
    ("pre", "architecture", "expected"),
    [
        ("refact", "llama", "aB|'s|  |1|2|3|4| 中a|./|\n|/|b"),
        ("refact", "granitemoe", "aB|'s| | 1234| 中a|./|\n|/|b"),
        ("dbrx", "phi3", "aB|'s| | |123|4| 中a|./\n|/b"),
        ("tekken", "llama", "a|B|'s| | |1|2|3|4| 中a|./\n/|b"),
        ("tekken-num3", "llama", "a|B|'s| | |1|234| 中a|./\n/|b"),
        ("gpt-4o", "gpt-oss", "a|B's| | |123|4| 中a|./\n/|b"),
        ("kimi-k2", "deepseek2", "a|B's| | |123|4| |中|a|./\n|/b"),
        ("deepseek-v3", "deepseek2", "aB|'s|  |123|4| |中|a|./\n|/b"),
        ("deepseek-coder", "llama", "aB|'|s|  |1|2|3|4| |中|a|./|\n|/|b"),
    ],
)
def test_each_family_cuts_text_its_own_way(path, pre, architecture, expected):
    assert "|".join(pieces_of(path, pre, architecture)("aB's  1234 中a./\n/b")) == expected


@pytest.mark.parametrize(("pre", "count"), [("smaug-bpe", 1), ("dbrx", 2)])
def test_only_some_families_take_a_word_whole(path, pre, count):
    assert len(Tokenizer(write(path, extended(TINY, {"abc": 1}) | {"pre": pre})).encode("abc")) == count


def test_kimi_needs_no_merges(path):
    tokenizer = Tokenizer(write(path, extended(TINY, {"bc": 1}) | {"pre": "kimi-k2", "merges": None}))
    assert [*map(tokenizer.token_bytes, tokenizer.encode("abcbc"))] == [b"ab", b"c", b"bc"]


def test_derived_merges_equal_those_of_a_plain_search():
    rng = random.Random(0)
    for _ in range(50):
        tokens = sorted({"".join(rng.choices("a▁🦙\0 ", k=rng.randint(1, 5))) for _ in range(rng.randrange(1, 300))})
        usable, costs = [rng.random() < 0.9 for _ in tokens], [rng.randrange(20) for _ in tokens]
        cost = {text: c for text, use, c in zip(tokens, usable, costs, strict=True) if use and " " not in text}
        pairs = [(left, right) for left in cost for right in cost if left + right in cost]
        pairs.sort(key=lambda pair: (cost["".join(pair)], -len(pair[0]), "".join(pair)))
        assert derive_merges(tokens, np.array(usable), np.array(costs)) == [*map(" ".join, pairs)]


def test_added_tokens_keep_their_kinds_and_ids(path):
    types = {"<|tool_call|>": TokenType.CONTROL, "[PAD258]": TokenType.UNUSED, "<think>": TokenType.USER_DEFINED}
    types |= {"café": TokenType.USER_DEFINED, "[PAD261]": TokenType.USER_DEFINED, "": TokenType.NORMAL}
    tokenizer = Tokenizer(write(path, extended(TINY, types) | {"bos_token_id": BYTES.index(",")}))
    assert tokenizer.added_ids == {"<|tool_call|>": 257, "<think>": 259, "café": 260}
    assert (tokenizer.special_ids, tokenizer.vocab_size, tokenizer.token_bytes(261)) == ({257}, 261, b"")
    assert tokenizer.decode(tokenizer.encode("<think>café,<|tool_call|>")) == "<think>café,"


def test_phi_3_markers_swallow_the_space_after_them(path, scored):
    fields = extended(scored, {"<|user|>": 3}) | {"scores": [*scored["scores"], 0.0]}
    tokenizer = Tokenizer(write(path, fields, "phi3"))
    assert tokenizer.encode("<|user|>\nthe") == tokenizer.encode("<|user|>the")
    assert tokenizer.encode("<s>\nthe") != tokenizer.encode("<s>the")


@pytest.mark.parametrize("opening", ["{{ bos_token }}", "<s>", "", "  {% set a = 1 %}"])
def test_a_chat_has_one_bos(path, scored, opening):
    write(path, scored, template=opening + "{{ messages[0].content }}")
    tokenizer, prompt = Tokenizer(path), ChatTemplate(path).render(CHAT)
    assert prompt == "<s>the cat"
    assert tokenizer.encode(prompt, add_special_tokens=False) == tokenizer.encode("the cat")


def test_the_file_decides_what_frames_a_prompt(path, scored):
    write(path, scored | {"add_bos_token": False, "add_eos_token": True}, template="{{ messages[0].content }}")
    assert (Tokenizer(path).encode(""), ChatTemplate(path).render(CHAT)) == ([2], "the cat")


def test_a_header_alone_gives_the_named_templates(path):
    named = [{"name": "default", "template": "plain{{ eos_token }}"}, {"name": "tool_use", "template": "tools"}]
    header = read_header(write(path, TINY | {"eos_token_id": 256, "pre": "unheard-of"}, template=named))
    path.unlink()
    template = ChatTemplate(header)
    assert (template.render(CHAT), template.render(CHAT, tools=[{}])) == ("plainab", "tools")


@pytest.mark.parametrize(
    ("added", "fields", "ends"),
    [
        ({"<a>": 3, "<b>": 3, "<c>": 3, "<d>": 3}, {"eot_token_id": 258, "eom_token_id": 259}, ["<a>", "<b>", "<c>"]),
        ({"<|endoftext|>": 3, "<|end|>": 3, "<|user|>": 3}, {}, ["<|endoftext|>", "<|end|>"]),
        ({"<|return|>": 3, "<|end|>": 3, "<|call|>": 3}, {"eot_token_id": 258}, ["<|return|>", "<|call|>"]),
        ({"<eos>": 3, "<end_of_turn>": 1, "</s>": 4}, {"eot_token_id": -1}, ["<eos>", "<end_of_turn>"]),
        ({"<|im_end|>": 3, "</s>": 3}, {}, ["<|im_end|>", "</s>"]),
        ({"<a>": 3, "<|user|>": 3, "<|observation|>": 3}, {"pre": "glm4"}, ["<a>", "<|user|>", "<|observation|>"]),
    ],
)
def test_end_tokens_include_those_that_the_file_does_not_list(path, added, fields, ends):
    fields = extended(TINY, added) | {"eos_token_id": 257} | fields
    assert [fields["tokens"][token] for token in end_token_ids(read_header(write(path, fields)))] == ends


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "t5"}, '"t5" is not supported; use a model with the tokenizer gpt2'),
        ({"model": None}, "tokenizer.ggml.model is missing"),
        ({"pre": "falcon"}, '"falcon" is not supported; use a model with one of .*qwen2'),
        ({"pre": None}, "does not say how to split text.*convert"),
        ({"tokens": [1, 2]}, "tokens is missing, or is no array of strings"),
        ({"tokens": [*BYTES, "a"]}, 'the token "a" twice'),
        ({"token_type": [1, 1]}, "2 entries for 257 tokens"),
        ({"token_type": [9] * 257}, "unknown type 9"),
        ({"token_type": [5] * 257}, "no tokens for plain text"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["ab ab"]}, '"ab ab" makes no token'),
        ({"merges": ["ab"]}, "not a valid tokenizer.*convert"),
        ({"eos_token_id": 257}, "eos_token_id is 257, and there are 257 tokens"),
        ({"model": "llama"}, "scores is missing"),
        ({"model": "llama", "scores": [float("nan")] * 257}, "not a finite number"),
    ],
)
def test_a_bad_tokenizer_is_refused_in_one_line(path, changes, cause, capfd):
    with pytest.raises(ModelError, match=cause) as caught:
        Tokenizer(write(path, TINY | changes))
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)
    assert "panicked" not in capfd.readouterr().err


def test_a_bad_template_fails_only_a_chat(path):
    template = ChatTemplate(write(path, TINY | {"eos_token_id": 999}, template="a"))
    with pytest.raises(RequestError, match=r"unusable.*eos_token_id"):
        template.render(CHAT)


def test_random_damage_is_refused_or_harmless(tmp_path, scored, capfd):
    rng, refused = random.Random(0), 0
    values = [None, 0, 3, 5, -7, 256, 10**6, 0.5, True, "", " ", "a", "a b", "b a c", "<unk>", "gemma4", [1], ["a"]]
    keys = ["unknown_token_id", "eot_token_id", "add_bos_token", "add_eos_token", "add_space_prefix", "pre"]
    for attempt in range(400):
        fields = dict(rng.choice([TINY, scored]))
        for key in rng.choices([*fields, *keys], k=rng.randint(1, 2)):
            if isinstance(old := fields.get(key), list) and rng.random() < 0.8:
                at, new = rng.choice([0, len(old) - 1]), rng.choice([v for v in values if type(v) is type(old[0])])
                fields[key] = [*old[:at], new, *old[at + 1 :]]
            else:
                fields[key] = rng.choice(values)
        path = write(tmp_path / str(attempt), fields)
        try:
            tokenizer, ends = Tokenizer(path), end_token_ids(read_header(path))
        except ModelError:
            refused += 1
            continue
        ids = tokenizer.encode("ab the cat 🦙<unk>")
        assert tokenizer.decode(ids)
        assert all(0 <= token < len(fields["tokens"]) for token in ids + ends)
    assert 50 < refused < 350
    assert "panicked" not in capfd.readouterr().err
