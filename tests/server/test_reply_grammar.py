"""Whatever a reply's grammar allows, the parser must read as it was meant."""

import json
import random
import re
from dataclasses import replace

import pytest

from kvell.server.constraints import Constraint
from kvell.server.grammar import reply_grammar
from kvell.server.tools import Tool, Toolbox
from kvell.text.calls import GEMMA_4, GEMMA_THINK, GLM, GLM_4_5, GRANITE, HARMONY, HERMES, LLAMA, MISTRAL, MISTRAL_ARGS
from kvell.text.reply import Expected, ReplyParser
from tests.server.grammars import FORMATS, vocabulary
from tests.support.constraints import END
from tests.support.templates import FRAMED

PARAMETERS = {"properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"], "$defs": {"a": {"enum": [1, "}"]}}}
FUNCTIONS = {name: Tool({"name": name, "parameters": PARAMETERS}) for name in ("get", "get_all")}

each_kind_of_marker = pytest.mark.parametrize("kind", ["text", "added", "special"])


def walk(kind, expected, answer=None, *, begin="", spelled=False, seed=0):
    """The parts of a reply that starts with `begin` and goes on at random."""
    tokenizer, walker, added = vocabulary(kind, expected.channels)
    box = Toolbox(FUNCTIONS, FUNCTIONS if expected.calls else {}, expected.forced)
    allowed = walker.start({"grammar": reply_grammar(expected, box, answer, added)})
    rng, given, tokens = random.Random(seed), (vocabulary("text")[0] if spelled else tokenizer).encode(begin).ids, []
    while END not in tokens:
        tokens.append(given.pop(0) if given else END if END in allowed and rng.random() < 0.5 else rng.choice(allowed))
        assert tokens[-1] in allowed, tokenizer.decode(tokens, False)
        allowed = walker.take(tokens[-1])
    return ReplyParser(expected).push(tokenizer.decode(tokens[:-1], False), last=True)


def count_calls(parts):
    assert [part.kind for part in parts] == ["call", "arguments"] * (len(parts) // 2)
    assert all(part.text in FUNCTIONS for part in parts[::2])
    assert all(json.loads(part.text) in ({"a": 1}, {"a": "}"}) for part in parts[1::2])
    return len(parts) // 2


@each_kind_of_marker
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("parallel", [True, False])
def test_forced_calls(kind, form, parallel):
    expected = Expected(calls=form, forced=True, parallel=parallel)
    counts = {count_calls(walk(kind, expected, seed=seed)) for seed in range(12)}
    assert min(counts) == 1
    if parallel and form is not LLAMA:
        two = form.write([{"name": name, "arguments": {"a": 1}} for name in FUNCTIONS])
        assert count_calls(walk(kind, expected, begin=f"{two}<|end|>")) == 2
    else:
        assert max(counts) == 1


@each_kind_of_marker
@pytest.mark.parametrize("form", [HERMES, GRANITE, MISTRAL, MISTRAL_ARGS, *FRAMED])
def test_strict_calls_may_follow_free_text(kind, form):
    for opener in form.openers:
        for spelled in (False, True):
            text, *calls = walk(kind, Expected(calls=form), begin=f"Wait <{opener}", spelled=spelled)
            assert text == ("text", "Wait <")
            assert count_calls(calls)
    assert walk(kind, Expected(calls=form), begin="No.<|end|>") == [("text", "No.")]


@each_kind_of_marker
@pytest.mark.parametrize(("thinking", "begin"), [("maybe", "<think>\nHm\n</think>\n\n"), ("begun", "Hm</think>")])
@pytest.mark.parametrize(
    ("answer", "pattern"),
    [
        (("json", {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}), r"\[1, 1\]"),
        (("regex", r"[a/]\/\d{0}é" + "\n!"), "[a/]/é\n!"),
        (("choice", ['a"b', "鬱"]), 'a"b|鬱'),
        (("grammar", 'start: "x" TEXT\nTEXT: /[0-9]/'), "x[0-9]"),
    ],
)
def test_an_answer_is_constrained_after_free_reasoning(kind, thinking, begin, answer, pattern):
    reasoning, text = walk(kind, Expected(thinking=thinking), Constraint("", *answer), begin=begin)
    assert reasoning == ("reasoning", "Hm")
    assert re.fullmatch(pattern, text.text)


@pytest.mark.parametrize("form", FORMATS)
def test_with_tools_and_a_constraint_the_reply_is_one_or_the_other(form):
    expected, answer = Expected(calls=form, names=frozenset(FUNCTIONS)), Constraint("", "choice", ["yes"])
    replies = [walk("special", expected, answer, seed=seed) for seed in range(8)]
    assert {reply == [("text", "yes")] or not count_calls(reply) for reply in replies} == {True, False}


@pytest.mark.parametrize("form", [None, HERMES, GLM, GLM_4_5])
@pytest.mark.parametrize("gap", ["\n", " "])
def test_a_constrained_answer_opens_as_the_template_writes_one(form, gap):
    expected, answer = Expected(calls=form, gap=gap), Constraint("", "choice", [f"{gap}yes"])
    assert walk("special", expected, answer, begin=gap * 2) == [("text", f"{gap}yes")]
    if form:
        assert count_calls(walk("special", replace(expected, forced=True)))


@each_kind_of_marker
@pytest.mark.parametrize(
    ("form", "text"),
    [
        (MISTRAL, '[TOOL_CALLS][{"name": "get", "arguments": {"a": 1}, "id": "a1B2c3D4e"}]'),
        (MISTRAL_ARGS, '[TOOL_CALLS]get[CALL_ID]a1B2c3D4e[ARGS]{"a": 1}'),
        (LLAMA, '<|python_tag|>{"name": "get", "parameters": {"a": 1}}'),
        (GRANITE, '<tool_call>[{"name": "get", "arguments": {"a": 1}}]'),
        (HERMES, '<tool_call>\n{"name": "get", "arguments": {"a": 1}}\n</tool_call>\n\n'),
    ],
)
def test_a_forced_call_may_be_written_as_the_model_would(kind, form, text):
    parts = walk(kind, Expected(calls=form, forced=True), begin=f"{text}<|end|>")
    assert parts == [("call", "get"), ("arguments", '{"a": 1}')]


@each_kind_of_marker
def test_gemmas_thought_may_precede_a_forced_call(kind):
    expected = Expected(thinking="maybe", reasoning=GEMMA_THINK, calls=GEMMA_4, forced=True)
    thought, *calls = walk(kind, expected, begin="<|channel>thought\nHm\n<channel|>")
    assert thought == ("reasoning", "Hm")
    assert count_calls(calls)


MESSAGES = Expected(thinking="maybe", channels=HARMONY.channels, calls=HARMONY)
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@each_kind_of_marker
@pytest.mark.parametrize("head", ["", HARMONY.head % "get", *(head % "get_all" for head in HARMONY.other_heads)])
def test_a_forced_message_is_one_call_with_either_order_of_header(kind, head):
    forced = replace(MESSAGES, forced=True)
    for seed in range(4):
        thought, *calls = walk(kind, forced, begin=THOUGHT + head, seed=seed)
        assert (thought, count_calls(calls)) == (("reasoning", "Hm"), 1)
        assert count_calls(walk(kind, replace(forced, thinking="never"), seed=seed)) == 1


@each_kind_of_marker
def test_a_strict_call_may_follow_an_aside_and_cannot_hide_in_the_answer(kind):
    aside, *calls = walk(kind, MESSAGES, begin=HARMONY.text_before % "Wait" + " to=")
    assert (aside, count_calls(calls)) == (("text", "Wait"), 1)
    assert walk(kind, MESSAGES, begin="<|channel|>final<|message|>No.<|call|>") == [("text", "No.")]
    _, walker, added = vocabulary(kind, HARMONY.channels)
    grammar = {"grammar": reply_grammar(MESSAGES, Toolbox(FUNCTIONS, FUNCTIONS), None, added)}
    assert not walker.accepts(grammar, "<|channel|>final<|message|>No.<|end|>" + HARMONY.head % "get" + "{}")
    assert not walker.accepts(grammar, HARMONY.head % "other" + '{"a": 1}')


@each_kind_of_marker
@pytest.mark.parametrize("form", [None, HARMONY])
def test_the_final_message_is_constrained_after_free_reasoning(kind, form):
    parts = walk(kind, replace(MESSAGES, calls=form), Constraint("", "choice", ["yes"]), begin=f"{THOUGHT}<|channel|>f")
    assert parts == [("reasoning", "Hm"), ("text", "yes")]
