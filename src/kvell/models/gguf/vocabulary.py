"""The tokenizer in a GGUF header, as the files of a model folder would give it. Faults raise `ModelError`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from kvell.errors import ModelError
from kvell.models.gguf.file import Array, Header
from kvell.models.gguf.merges import derive_merges
from kvell.models.gguf.splitting import SPLITTINGS
from kvell.models.settings import brief

CONVERT_AGAIN = "download the file again, or convert the model with a current llama.cpp"

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _ORDINARY, _UNUSED, _BYTE = range(1, 7)  # token types; ordinary: added, but not special
_KINDS = {"strings": (8,), "integers": (0, 1, 2, 3, 4, 5, 10, 11), "numbers": (4, 5, 6, 12)}  # of an array's values
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "seperator": "sep", "padding": "pad", "mask": "mask"}  # sic
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SPACE = "▁"
_MARKER = re.compile(r"<.+>|\[.+\]")
# A file has room for three end tokens, and converters seldom fill in more than one.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
}
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "[EOS]", "[EOT]"}  # plain text in other vocabularies
_GLM_ENDS = {"<|user|>", "<|observation|>"}


def tokenizer_json(header: Header) -> str:
    """The text of a tokenizer.json."""
    kind = header.metadata.text(_KEY + "model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise header.metadata.unsupported(_KEY + "model", "the tokenizer gpt2, llama or gemma4")
    tokens = _tokens(header)
    types = _types(header, tokens)
    added = _added(header, tokens, types)
    # As in a folder, the last added tokens lie outside the BPE model, and the padding after them has no tokens.
    size = int(np.flatnonzero(types != _UNUSED).max(initial=-1)) + 1
    while size - 1 in added:
        size -= 1
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        twice = next(text for token, text in enumerate(tokens) if ids[text] != token)
        raise _damaged(header, f"it has the token {brief(twice)} twice")
    if not size:
        raise _damaged(header, "it has no tokens for plain text")
    for text in tokens[size:]:
        del ids[text]
    document = (_byte_level if kind == "gpt2" else _sentencepiece)(header, ids, types[:size])
    document["model"] = {"type": "BPE", "vocab": ids, **document["model"]}
    document |= {"version": "1.0", "added_tokens": [*added.values()], "post_processor": _framing(header, tokens)}
    return msgspec.json.encode(document).decode()


def tokenizer_settings(header: Header) -> dict[str, Any]:
    """The named tokens and the chat templates of a tokenizer_config.json."""
    tokens, metadata = _tokens(header), header.metadata
    named = {f"{name}_token": tokens[token] for role, name in _ROLES.items() for token in _ids(header, role)}
    keys = [key for key in metadata.values if key == _TEMPLATE or key.startswith(_TEMPLATE + ".")]
    templates = {key[len(_TEMPLATE) + 1 :] or "default": metadata.text(key) for key in keys}
    if (bos := named.get("bos_token")) and _adds_bos(header):
        # llama.cpp adds BOS to every chat, so some publishers take it out of the template.
        for name, source in templates.items():
            if source and "bos_token" not in source and bos not in source:
                templates[name] = "{{ bos_token }}{# the template starts a line #}\n" + source
    return named | {"chat_template": templates}


def end_token_ids(header: Header) -> list[int]:
    """The tokens that end an answer, as a generation_config.json would list them, with EOS first."""
    tokens = _tokens(header)
    types = _types(header, tokens)
    glm = "glm" in header.metadata.text(_KEY + "pre", "")
    names = _ENDS | _ENDS_IF_CONTROL | (_GLM_ENDS if glm else set())
    controls = [token for token in np.flatnonzero(types == _CONTROL).tolist() if tokens[token] in names]
    others = [*_ids(header, "eot", "eom"), *controls]
    if any(tokens[token] == "<|return|>" for token in others):  # in harmony, more messages follow an <|end|>
        others = [token for token in others if tokens[token] != "<|end|>"]
    return list(dict.fromkeys(_ids(header, "eos") + others))


def _byte_level(header: Header, ids: dict[str, int], types: np.ndarray) -> dict[str, Any]:
    metadata = header.metadata
    if (name := metadata.text(_KEY + "pre", "default")) == "default":
        raise _damaged(header, f"{_KEY}pre does not say how to split text")
    if name == "refact" and metadata.text("general.architecture", "") in ("granite", "granitemoe"):
        name = "gpt-2"  # the converter's probe text misses that Granite 3 leaves a space with the digits after it
    if not (splitting := SPLITTINGS.get(name)):
        raise metadata.unsupported(_KEY + "pre", f"one of {', '.join(sorted(SPLITTINGS))}, or its safetensors")
    if name == "kimi-k2" and _KEY + "merges" not in header.arrays:  # tiktoken merges in the order of ids
        merges = derive_merges([*ids], types == _NORMAL, np.arange(len(ids)))
    else:
        merges = _merges(header, ids)
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if metadata.flag(_KEY + "normalizer.nfc", splitting.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "model": {"merges": merges, "ignore_merges": splitting.ignore_merges},
        "decoder": as_bytes,
    }


def _sentencepiece(header: Header, ids: dict[str, int], types: np.ndarray) -> dict[str, Any]:
    """Gemma 4's is one too, with its merges written out."""
    tokens, scored = _tokens(header), header.metadata.text(_KEY + "model") == "llama"
    merges = derive_merges([*ids], types == _NORMAL, _costs(header, types)) if scored else _merges(header, ids)
    unknown = next((tokens[token] for token in _ids(header, "unknown") if token < len(ids)), None)
    prefixed = header.metadata.flag(_KEY + "add_space_prefix", scored)
    joining = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}, {"type": "ByteFallback"}]
    unprefixing = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed
    # Models were trained on the text between special tokens encoded apart, each part with its space.
    scheme = "always" if prefixed else "never"
    return {
        "pre_tokenizer": {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False},
        "model": {"merges": merges, "unk_token": unknown, "fuse_unk": True, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [*joining, {"type": "Fuse"}, *unprefixing]},
    }


def _costs(header: Header, types: np.ndarray) -> np.ndarray:
    """Of merging into each token: the cheapest merge comes first."""
    tokens = _tokens(header)
    scores = np.array(_array(header, "scores", "numbers", len(tokens)).tolist()[: len(types)], np.float64)
    if not np.isfinite(scores).all():
        raise _damaged(header, "a token's score is not a finite number")
    if (normal := scores[types == _NORMAL]).size and normal.min() == normal.max():
        # A conversion from tokenizer.json loses the scores. Ids are in their order, but runs of spaces merge last.
        return np.array([token if tokens[token].strip(_SPACE) else len(types) for token in range(len(types))])
    return -scores


def _merges(header: Header, ids: dict[str, int]) -> list[str]:
    merges: list[str] = _array(header, "merges", "strings").tolist()
    # The library reports a part that is no token, but may panic if the whole is none.
    if stray := [merge for merge in merges if merge.replace(" ", "") not in ids]:
        raise _damaged(header, f"the merge {brief(stray[0])} makes no token")
    return merges


def _added(header: Header, tokens: Sequence[str], types: np.ndarray) -> dict[int, dict[str, Any]]:
    kind = header.metadata.text(_KEY + "model")
    # The file has no place for these flags. Phi-3's markers swallow the space after them.
    strips = kind == "llama" and header.metadata.text("general.architecture", "") == "phi3"
    return {
        token: {
            "id": token,
            "content": tokens[token],
            # The converter makes Gemma 4's markers of calls and thoughts ordinary, for llama.cpp's parser to see them.
            "special": bool(types[token] != _ORDINARY or (kind == "gemma4" and "|" in tokens[token])),
            "rstrip": strips and tokens[token] not in ("<unk>", "<s>", "<|endoftext|>"),
            **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
        }
        for token in np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _ORDINARY))).tolist()
    }


def _framing(header: Header, tokens: Sequence[str]) -> dict[str, Any] | None:
    """The post-processor, which puts BOS and EOS around a prompt that is not a chat."""
    before = _ids(header, "bos") * _adds_bos(header)
    after = _ids(header, "eos") * header.metadata.flag(_KEY + "add_eos_token", False)
    if not before + after:
        return None
    first, last = ([{"SpecialToken": {"id": tokens[token], "type_id": 0}} for token in ids] for ids in (before, after))
    single = [*first, {"Sequence": {"id": "A", "type_id": 0}}, *last]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    used = {tokens[token]: {"id": tokens[token], "ids": [token], "tokens": [tokens[token]]} for token in before + after}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": used}


def _adds_bos(header: Header) -> bool:
    kind, splitting = header.metadata.text(_KEY + "model"), SPLITTINGS.get(header.metadata.text(_KEY + "pre", ""))
    usual = kind == "llama" or bool(splitting and splitting.adds_bos)
    return kind == "gemma4" or header.metadata.flag(_KEY + "add_bos_token", usual)  # Gemma 4's first files say false


def _types(header: Header, tokens: Sequence[str]) -> np.ndarray:
    """The type of each token, with the mistakes of older converters put right."""
    types = np.full(len(tokens), _NORMAL)
    if _KEY + "token_type" in header.arrays or _KEY + "token_type" in header.metadata:
        types = np.array(_array(header, "token_type", "integers", len(tokens)).tolist())
    if (stray := types[(types < _NORMAL) | (types > _BYTE)]).size:
        raise _damaged(header, f"a token has the unknown type {stray[0]}")
    named = [token for token in _ids(header, "bos", "eos", "eot", "eom") if _MARKER.fullmatch(tokens[token])]
    types[named + [token for token, text in enumerate(tokens) if text in _ENDS]] = _CONTROL
    types[[token for token, text in enumerate(tokens) if "[PAD" in text and text == f"[PAD{token}]"]] = _UNUSED
    return types


def _ids(header: Header, *roles: str) -> list[int]:
    """The ids of those roles that have one."""
    metadata, count, ids = header.metadata, len(_tokens(header)), []
    if metadata.text(_KEY + "model") == "llama":
        metadata = metadata.with_defaults(**{f"{_KEY}{r}_token_id": token for r, token in _SENTENCEPIECE_IDS.items()})
    for key in (f"{_KEY}{role}_token_id" for role in roles):
        if (token := metadata.values.get(key, -1)) in (-1, 2**32 - 1):  # how some writers say that there is none
            continue
        if type(token) is not int or not 0 <= token < count:
            raise _damaged(header, f"{key} is {brief(token)}, and there are {count:,} tokens")
        ids.append(token)
    return ids


def _tokens(header: Header) -> Sequence[str]:
    return _decoded(_array(header, "tokens", "strings"))


@lru_cache(maxsize=1)  # the tokenizer, the template and the end tokens each ask
def _decoded(tokens: Array) -> Sequence[str]:
    """An empty token is padding, and is named as the converter names that."""
    return tuple([text or f"[PAD{token}]" for token, text in enumerate(tokens.tolist())])


def _array(header: Header, name: str, of: str, count: int | None = None) -> Array:
    array = header.arrays.get(_KEY + name)
    if array is None or array.kind not in _KINDS[of]:
        raise _damaged(header, f"{_KEY}{name} is missing, or is no array of {of}")
    if count is not None and array.count != count:
        raise _damaged(header, f"{_KEY}{name} has {array.count:,} entries for {count:,} tokens")
    return array


def _damaged(header: Header, reason: str) -> ModelError:
    return ModelError(f"{header.path} has no valid tokenizer ({reason}); {CONVERT_AGAIN}")
