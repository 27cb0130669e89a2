import json
import re

import pytest

from kvell import LLM, RequestError, SamplingParams
from tests.speculative.test_engine import eager  # noqa: F401
from tests.support.models import SMALL_MODEL, write_tiny_model

ITEM = {
    "type": "object",
    "properties": {"size": {"enum": ["small", "large"]}},
    "required": ["size"],
    "additionalProperties": False,
}
CASES = [
    ({"json": {"type": "array", "items": ITEM, "minItems": 4, "maxItems": 4}}, lambda text: len(json.loads(text)) == 4),
    ({"json": json.dumps(ITEM)}, lambda text: json.loads(text)["size"] in ("small", "large")),
    ({"regex": r"(ab[cd]é){9}\d"}, lambda text: re.fullmatch(r"(ab[cd]é){9}\d", text)),
    ({"regex": "[ -~]{60}"}, lambda text: len(text) == 60),  # so loose that a draft model is often right
    ({"choice": ['say "yes"', "nø\n", "a\\b"]}, lambda text: text in ('say "yes"', "nø\n", "a\\b")),
    ({"json": {"const": "a<|im_end|>b"}}, lambda text: json.loads(text) == "a<|im_end|>b"),
    ({"choice": ["<|im_start|>x"]}, lambda text: text == "<|im_start|>x"),
    ({"grammar": 'start: "(" start ")" | "x" | "yy"'}, lambda text: text.count("(") == text.count(")")),
]


def params(seed, constraint):
    return SamplingParams(
        structured_outputs=constraint, seed=seed, temperature=1, max_tokens=300, logprobs=1, ignore_eos=True
    )


def test_constraints_hold_and_are_exact_under_batching_preemption_and_speculation(tiny_model, eager):  # noqa: F811
    cases = [(params(seed, constraint), holds) for constraint, holds in CASES for seed in range(3)]
    with LLM(tiny_model, draft="off") as llm:
        wanted = [llm.generate("go", each)[0] for each, _ in cases]
    assert all(
        answer.finish_reason == "stop" and holds(answer.text) for answer, (_, holds) in zip(wanted, cases, strict=True)
    )
    for options in ({"draft": "ngram"}, {"draft": tiny_model}, {"kv_cache": "80KiB", "max_num_batched_tokens": 7}):
        with LLM(tiny_model, **options) as llm:
            got = llm.generate(["go"] * len(cases), [each for each, _ in cases])
        assert [answer.logprobs for answer in got] == [answer.logprobs for answer in wanted]
        assert "draft" not in options or any(answer.accepted_draft_tokens for answer in got)


def test_a_real_model_writes_an_object_and_its_logprobs_are_the_raw_model_s():
    asked = [{"role": "user", "content": "Give the capital of France as JSON."}]
    with LLM(SMALL_MODEL) as llm:
        each = SamplingParams(
            structured_outputs={"json_object": True}, temperature=0, max_tokens=200, logprobs=0, prompt_logprobs=0
        )
        answer = llm.chat(asked, each)[0]
        scored = llm.generate(llm.tokenize(asked) + answer.token_ids, SamplingParams(max_tokens=0, prompt_logprobs=0))[
            0
        ]
    assert isinstance(json.loads(answer.text), dict)
    assert scored.prompt_logprobs == answer.prompt_logprobs + answer.logprobs


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"json": {"type": "strng"}}, "strng"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"type": "integer", "minimum": 5, "maximum": 1}}, "schema is invalid or unsupported"),
        ({"json": "{"}, "not usable JSON"),
        ({"regex": "("}, "regex is invalid or unsupported"),
        ({"regex": "\ud800"}, "not usable JSON"),
        ({"grammar": "start: missing"}, "grammar is invalid or unsupported"),
        ({"choice": []}, "must set one of"),
        ({"regex": "a", "choice": ["a"]}, "must set one of"),
        ({}, "must set one of"),
        ("json", "must set one of"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_fault(tiny_model, constraint, words):
    with LLM(tiny_model) as llm, pytest.raises(RequestError, match=words) as caught:
        llm.generate("go", params(0, constraint))
    assert caught.value.param == "structured_outputs"


def test_a_grammar_that_fails_on_the_way_ends_only_its_own_request(tiny_model):
    with LLM(tiny_model) as llm:
        plain = SamplingParams(temperature=0, max_tokens=1500, ignore_eos=True)
        other = llm.stream("a", plain)
        tokens = next(other).token_ids
        with pytest.raises(RequestError, match="could not be followed"):
            llm.generate("go", params(0, {"grammar": 'start: "a" "b" never\nnever: never "c"'}))
        assert tokens + [token for piece in other for token in piece.token_ids] == llm.generate("a", plain)[0].token_ids


def test_padding_rows_of_the_vocabulary_are_never_allowed(tmp_path):
    with LLM(write_tiny_model(tmp_path, vocab_size=1100)) as llm:
        each = SamplingParams(structured_outputs={"regex": ".{40}"}, logit_bias={1050: 100}, seed=1)
        answer = llm.generate("go", each)[0]
    assert len(answer.text) == 40 and max(answer.token_ids) < 935
