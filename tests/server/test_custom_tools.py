"""The input of a custom tool obeys its grammar, though the model writes it within a JSON string."""

import json
import random
import re

import pytest

from kvell.errors import RequestError
from tests.server.grammars import Compiler

# The language of Codex's apply_patch, less its moves.
PATCH = r"""
start: "*** Begin Patch" LF file+ "*** End Patch" LF?  // a comment
file: "*** Add File: " path LF added+
    | "*** Update File: " path LF (context | changed)+
path: /(.+)/
added: "+" /(.*)/ LF -> line
context: ("@@" | "@@ " /(.+)/) LF
changed: ("+" | "-" | " ") /(.*)/ LF

%import common.LF
"""
EDIT = '*** Begin Patch\n*** Update File: a b.py\n@@ def f():\n-\tsay("\\n")\n+\tsay("鬱 }")\n+\n*** End Patch\n'
BLOCKS = r"""
?start: "{" LF (start | LINE LF)* "}"
LINE: /[^\n{}]+/
%import common.NEWLINE -> LF
"""
SUMS = r"""
start: term [("+" | "minus"i) start]
term.2: NUMBER | ESCAPED_STRING | "a".."c" ~ 2 | "(" start ")"
%import common (NUMBER, ESCAPED_STRING, WS)
%ignore WS
"""


def custom(definition, syntax="lark"):
    shape = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "f", "format": shape}}


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize(
    ("tool", "good", "bad"),
    [
        (custom(PATCH), [EDIT], [EDIT[:-4], EDIT.replace("\n-", "\n*"), EDIT.replace("\n", "\\n")]),
        (custom(BLOCKS), ['{\nsay "a\\"\n{\nb\n}}'], ["{\n{\n}", "{a}"]),
        (custom(SUMS), [' (1.5 +\n"a\\"")\tMINUS ab'], ["(1", "ad", '"a']),
        (custom('start: "ok"'), ["ok"], ["", "ok "]),
        (custom(r'start: ("\x41" | "\"" | /[\/\t]/)*'), ["", 'A"/\t'], ["\\", "x41"]),
        (custom(r"^(?i:a)[^a]\s/.(?s:.)\p{Greek}+?$", "regex"), ['A"\n/\\\nπ'], ['A"\n/\n\nπ', "aa /..π"]),
    ],
)
def test_the_input_obeys_its_grammar(tool, good, bad, choice):
    call = Compiler().reply([tool], choice)
    assert len(call.tries) == 1
    assert [text for text in [*good, *bad] if call.takes_call({"input": text})] == good


def test_a_pattern_means_what_it_did():
    rng = random.Random(0)
    atoms = ["a", '"', "/", r"\\", r"\n", ".", r"\s", r"\S", '[^"]', r"[\\n]", "[^\n/]", "[ -~]", "(a|\n)", "n"]
    for _ in range(12):
        pattern = "".join(rng.choice(atoms) + rng.choice(["", "", "*", "+", "?", "{1,2}"]) for _ in range(3))
        call = Compiler().reply([custom(pattern, "regex")])
        for text in ("".join(rng.choices('an"/\\\n\t', k=rng.randrange(5))) for _ in range(12)):
            assert call.takes_call({"input": text}) == bool(re.fullmatch(pattern, text)), (pattern, text)
        assert re.fullmatch(pattern, json.loads(call.sample(0).split("\n")[1])["arguments"]["input"]), pattern


@pytest.mark.parametrize(
    "tool",
    [
        custom("start: missing"),
        custom("start: %json {}"),
        custom('start: ("a"'),
        custom("(?=a)a", "regex"),
        custom("[z-a]", "regex"),
        custom("a" * 40_000, "regex"),
        custom("a", "peg"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_only_if_its_tool_is_forced(tool):
    with pytest.raises(RequestError) as refusal:
        Compiler().reply([tool])
    assert refusal.value.param == "tools[0]"
    assert Compiler().reply([tool], "auto").takes_call({"input": "anything"})


def test_no_grammar_fails_a_tool_that_is_only_offered():
    rng = random.Random(0)
    signs = [*'"/\\()[]{}|*+?~:.\n', "..", "start", "%ignore", "%import common", r"\ud800", "(?i", "\\x"]
    for _ in range(300):
        grammar = rng.choice([PATCH, BLOCKS, SUMS])
        at = rng.randrange(len(grammar))
        grammar = grammar[:at] + rng.choice(signs) + grammar[at + rng.randrange(3) :]
        tool = rng.choice([custom(grammar), custom("".join(rng.choices(signs, k=4)), "regex")])
        assert len(Compiler().reply([tool], "auto").tries) <= 3
