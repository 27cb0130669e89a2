"""gpt-oss's replies, which are messages on channels."""

import random
from dataclasses import replace

import pytest

from kvell.text.calls import HARMONY
from kvell.text.reply import Expected, ReplyParser
from tests.text.replies import cut_at_random, parse, read

EXPECTED = Expected(thinking="maybe", channels=HARMONY.channels, calls=HARMONY, names=frozenset({"f", "g h"}))
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize("thought", ["", THOUGHT])
@pytest.mark.parametrize(
    "header",
    [
        *(head % "f" for head in (HARMONY.head, *HARMONY.other_heads)),
        "<|channel|>analysis to=functions.f code<|message|>",
        "<|channel|>commentary to=functions.f<|channel|>commentary<|message|>",
        "<|channel|>commentary<|constrain|>json to=functions.f<|message|>",
        "<|channel|>commentary to=f<|message|>\n",
        "<|channel|>commentary to=functions.f json",
        "<|start|>assistant to=functions.f<|message|>",
    ],
)
def test_a_call_is_a_message_with_a_recipient(thought, header):
    wanted = [("reasoning", "Hm")] * bool(thought) + [("call", "f"), ("arguments", {"a": "<|end|>"})]
    assert read(EXPECTED, thought + header + '{"a": "<|end|>"}') == wanted


@pytest.mark.parametrize(
    "text",
    [
        f"{THOUGHT}{FINAL}Yes",
        f"{THOUGHT}{FINAL}Yes<|end|>",
        f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>Yes",
        f"{THOUGHT}<|channel|>commentary?<|message|>Yes",
        f"{THOUGHT}<|channel|>commentary to=assistant<|message|>Yes",
        f"{THOUGHT}<|channel|>finalYes",
        f"{THOUGHT}<|message|>Yes",
        f"<|channel|>analysis<|message|>Hm{FINAL}Yes",
        f"<|channel|>analysis<|message|>Hm<|start|>assistant{FINAL}Yes",
        f"<|channel|>analysis Hm<|end|>{FINAL}Yes",
        "<|channel|>analysis<|message|>Hm<|end|>Yes",
    ],
)
def test_malformed_headers_lose_nothing(text):
    assert read(EXPECTED, text) == [("reasoning", "Hm"), ("text", "Yes")]


@pytest.mark.parametrize(
    ("fields", "text", "parts"),
    [
        ({}, "final words", [("text", "final words")]),
        ({}, "<|channel|>final" + "x" * 500, [("text", "x" * 500)]),
        ({}, f"{THOUGHT}{THOUGHT}{FINAL} a", [("reasoning", "Hm\n\nHm"), ("text", " a")]),
        ({}, HARMONY.head % "g h", [("call", "g h"), ("arguments", "{}")]),
        ({}, HARMONY.head % "analysis" + "*** Patch", [("call", "analysis"), ("arguments", "*** Patch")]),
        ({}, "<|channel|>analysis to=python<|message|>1 + 1", [("reasoning", "1 + 1")]),
        ({"calls": None}, HARMONY.head % "analysis" + "{}", [("text", "{}")]),
        ({"thinking": "never"}, "to=f goes on", [("text", "to=f goes on")]),
    ],
)
def test_other_replies(fields, text, parts):
    assert parse(replace(EXPECTED, **fields), list(text))[0] == parts


def test_a_reply_cut_in_a_header_leaks_none_of_it():
    header = HARMONY.other_heads[1] % "f"
    for end in range(len(header)):
        assert parse(EXPECTED, [THOUGHT + header[:end]], cut_short=True) == ([("reasoning", "Hm")], 0, False)


def test_a_body_is_not_held_back():
    parser = ReplyParser(EXPECTED)
    assert parser.push("<|channel|>analysis<|message|>H") == [("reasoning", "H")]
    assert parser.push(f"<|end|><|start|>assistant{HARMONY.head % 'f'}{{") == [("call", "f"), ("arguments", "{")]


def test_cuts_make_no_difference():
    rng = random.Random(0)
    words = [THOUGHT, FINAL, *(head % "f" for head in HARMONY.other_heads), *HARMONY.markers, '{"a": 1}', "x" * 150]
    words += ["to=", "functions.", "g h", "analysis", "final", "assistant", *'{}" \n<']
    for _ in range(1500):
        text = "".join(word[: rng.choice([999, 999, rng.randrange(40)])] for word in rng.choices(words, k=10))
        expected = replace(
            EXPECTED,
            thinking=rng.choice(["maybe", "maybe", "never"]),
            calls=rng.choice([HARMONY, HARMONY, None]),
            parallel=rng.random() < 0.8,
        )
        cut_short = rng.random() < 0.5
        result = parse(expected, [text], cut_short)
        assert parse(expected, cut_at_random(rng, text), cut_short) == parse(expected, [text, ""], cut_short) == result
        kinds = [None, *(kind for kind, _ in result[0])]
        assert all(kinds[at - 1] == "call" for at, kind in enumerate(kinds) if kind == "arguments"), text
