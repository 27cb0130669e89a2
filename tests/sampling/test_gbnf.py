import os
import re
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvell import SamplingParams
from kvell.effort import AbandonedError, Pacer, effort
from kvell.errors import RequestError
from kvell.sampling.depth import check_grammar
from kvell.sampling.gbnf import as_lark
from tests.support.constraints import Walker, byte_tokenizer

walker = Walker(byte_tokenizer())
quick = settings(max_examples=int(os.environ.get("KVELL_EXAMPLES", 150)))

# Each as GBNF and as Python's regex.
ITEMS = [
    ('"a"', "a"),
    ('"ab"', "ab"),
    ('""', ""),
    (r'"\u00e9"', "é"),
    (r'"\"\n#"', '"\n#'),
    ("[a-b]", "[ab]"),
    (r"[^a\n]", "[^a\n]"),
    (r"[a&&\]/-]", r"[a&\]/-]"),
    (".", "(?s:.)"),
]
TIMES = st.sampled_from(["*", "+", "?", "{2}", "{0,2}", "{ 1, }"])
expressions = st.recursive(
    st.sampled_from(ITEMS),
    lambda inner: (
        st.builds(lambda a, b: (f"{a[0]} {b[0]}", f"{a[1]}{b[1]}"), inner, inner)
        | st.builds(lambda a, b: (f"({a[0]} # note\r\n | {b[0]})", f"(?:{a[1]}|{b[1]})"), inner, inner)
        | st.builds(lambda a: (f"( | {a[0]})", f"(?:|{a[1]})"), inner)
        | st.builds(lambda a, t: (f"({a[0]}){t}", f"(?:{a[1]}){t.replace(' ', '')}"), inner, TIMES)
        | st.builds(lambda a, t: (f"({a[0]}){t}?", f"(?:(?:{a[1]}){t.replace(' ', '')})?"), inner, TIMES)
    ),
    max_leaves=5,
)


@quick
@given(
    first=expressions, second=expressions, texts=st.lists(st.text('ab\né"#&]-', max_size=4), max_size=6), data=st.data()
)
def test_a_grammar_accepts_what_the_same_regex_does(first, second, texts, data):
    grammar = f"\ufeffroot ::= start start-2\r\n\r\nstart ::= {first[0]}\nstart-2 ::=\n  {second[0]}"
    pattern = re.compile(first[1] + second[1])
    sentence = data.draw(st.from_regex(pattern, fullmatch=True, alphabet='ab\né"#&]-/'))
    for text in (*texts, *[sentence][: len(sentence) < 20]):
        assert walker.accepts({"grammar": grammar}, text) == bool(pattern.fullmatch(text)), text


PIECES = ["root", "x", " ", "\n", "::=", "\nx ::= ", *'"\\[]^-()|*+?{},.#<>!0u%/:', "json", "\\u12", "\\UFFFFFFFF"]


@quick
@given(st.sampled_from(["root ::= ", "start: "]), st.lists(st.sampled_from(PIECES), max_size=25))
def test_any_text_is_converted_or_refused(opening, pieces):
    text = opening + "".join(pieces)
    try:
        check_grammar(lark := as_lark(text))
    except ValueError as error:
        assert re.match(r"in line \d+, |the rule ", str(error))
    else:
        assert len(lark) <= 12 * len(text)


def test_recursion_and_special_tokens():
    nested = 'root ::= "(" root ")" | word\nword ::= [a-z]+'
    assert walker.accepts({"grammar": nested}, "((ab))") and not walker.accepts({"grammar": nested}, "((ab)")
    assert walker.start({"grammar": 'root ::= <[7]> "a"'}) == [7]


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('x ::= "a"', "no rule named root"),
        ("root ::= other", "the rule other is used but not defined"),
        ('root ::= "a"\nx ::= ("b"\ny ::= "c"', "in line 2, a bracket has no partner"),
        ('root ::= "a"\n\nx ::= "b', 'in line 3, " is never closed'),
        (r'root ::= "\q"', "is not a valid escape"),
        ("root ::= * x", "follows nothing"),
    ],
)
def test_a_fault_is_named(grammar, words):
    with pytest.raises(ValueError, match=words):
        as_lark(grammar)


def test_a_grammar_over_a_mebibyte_is_refused_before_it_is_read():
    assert as_lark('root ::= "a" #'.ljust(2**20, "x")) == as_lark('root ::= "a"')
    with pytest.raises(ValueError, match="longer than 1048576 characters"):
        as_lark("root ::= ) #".ljust(2**20 + 1, "x"))  # reading it would find the bracket


@pytest.mark.parametrize("kind", ["grammar", "regex", "choice", "json"])
def test_no_constraint_may_exceed_a_mebibyte_in_bytes(kind):
    def params(text):
        value = {"choice": [text], "json": {"const": text}}.get(kind, text)
        return SamplingParams(structured_outputs={kind: value})

    assert kind in params("a" * (2**20 - 32)).structured_outputs
    with pytest.raises(RequestError, match=r"structured_outputs .* longer than 1048576 bytes"):
        params("é" * 2**19)


def test_conversion_stops_once_the_client_has_left():
    class LeavesMeanwhile(threading.Event):
        looks = 0

        def is_set(self):
            self.looks += 1
            return self.looks > 5

    chain = "root ::= r0\n" + "".join(f'r{number} ::= "a" r{number + 1}\n' for number in range(2000))
    with effort(threading.Event(), Pacer()):
        assert as_lark(chain + 'r2000 ::= "b"').startswith("start:")
    with effort(LeavesMeanwhile(), Pacer()), pytest.raises(AbandonedError):
        as_lark(chain + "r2000 ::= )")  # it never gets as far as the bracket
