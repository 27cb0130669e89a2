"""Completion requests that are costly for a server. `neighbours.py` and the tests use them."""

from typing import Any

Json = dict[str, Any]

ENDLESS_REGEX = "((a{1000}){1000}){1000}"  # compiling it does not end
AMBIGUOUS_GRAMMAR = "start: x\nx: x x | /[a-z ]/"  # each mask takes longer than the last


def chained_refs(length: int) -> Json:
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length - 1)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length - 1}": {"type": "null"}}}


def chained_rules(length: int, first: str = "start", sign: str = ":") -> str:
    links = (f'r{n} {sign} "a" r{n + 1}' for n in range(1, length))
    return "\n".join([f"{first} {sign} r1", *links, f'r{length} {sign} "z"'])


def requests(vocab_size: int, long_prompt: int) -> dict[str, Json]:
    """By name, the fields that join a short prompt. `long_prompt` is in tokens."""
    wide = {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(510)}}
    large = {"enum": [f"{n} {'x' * 92}" for n in range(10_000)]}
    many = {"prompt": ["a"] * 8, "n": 128}
    return {
        "1,000 chained $refs": {"guided_json": chained_refs(1000)},
        "3,000 chained Lark rules": {"guided_grammar": chained_rules(3000)},
        "20,000 chained GBNF rules": {"guided_grammar": chained_rules(20_000, "root", "::=")},
        "a regex of a billion letters": {"guided_regex": ENDLESS_REGEX},
        "an ambiguous grammar, n 16": {"guided_grammar": AMBIGUOUS_GRAMMAR, "n": 16},
        "2,001 choices": {"guided_choice": [f"the answer is number {n}" for n in range(2001)]},
        "510 optional properties": {"guided_json": wide},
        "a 1 MB schema, 1,024 choices": many | {"guided_json": large},
        "long prompts, 1,024 choices": many | {"prompt": [[7 + n] * long_prompt for n in range(8)]},
        "a bias for each token, 1,024 choices": many | {"logit_bias": dict.fromkeys(map(str, range(vocab_size)), 1)},
    }
