"""What each value of `tokenizer.ggml.pre` stands for. A file only names how text is split before byte-level BPE.

The patterns are those of the models' own tokenizers, which llama.cpp in places only approximates.
"""

from __future__ import annotations

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    nfc: bool = False
    ignore_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # where the file does not say


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_word(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, suffix: str = "", only: str = "", after_signs: str = r"\r\n/") -> str:
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


_KIMI = r"\p{Han}+|" + _by_case(_DIGITS, f"{_SUFFIX}?", only=r"&&[^\p{Han}]", after_signs=r"\r\n")
_DIGITS_FROM_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2": Splitting((_GPT_2,)),
        "smollm refact starcoder": Splitting((_DIGIT, _GPT_2)),
        "llama-bpe llama3 llama-v3 lfm2": Splitting((_by_word(_DIGITS),), ignore_merges=True, adds_bos=True),
        "smaug-bpe glm4 glm5 chatglm-bpe": Splitting((_by_word(_DIGITS),), ignore_merges=True),
        "dbrx": Splitting((_by_word(_DIGITS),)),
        "qwen2 deepseek-r1-qwen": Splitting((_by_word(_DIGIT),), nfc=True),
        "qwen35": Splitting((_by_word(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
        "tekken pixtral": Splitting((_by_case(_DIGIT),), ignore_merges=True, adds_bos=True),
        "tekken-num3": Splitting((_by_case(_DIGITS_FROM_RIGHT),), ignore_merges=True, adds_bos=True),
        "gpt-4o": Splitting((_by_case(_DIGITS, f"{_SUFFIX}?"),), ignore_merges=True),
        "kimi-k2": Splitting((_KIMI,), ignore_merges=True),
        "deepseek-coder": Splitting(_DEEPSEEK_CODER),
        "deepseek-v3": Splitting(_DEEPSEEK_V3),
    }.items()
    for name in names.split()
}
