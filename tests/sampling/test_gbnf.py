import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
