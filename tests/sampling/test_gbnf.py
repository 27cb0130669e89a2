import itertools
import os
import random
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
from tests.support.constraints import END, Walker, byte_tokenizer

tokenizer = byte_tokenizer()
walker = Walker(tokenizer)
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
    ("grammar", "text"),
    [
        ('root ::= t "\\n"\nt ::= n | "(" t ")"\nn ::= "4" [ \\n]*', "4\n"),
        ('root ::= "a" "b" root | "abc"', "ababc"),
        ('root ::= "<" root | "<=" "x" | "=y"', "<=y"),
        ('root ::= word "s" | "while" root\nword ::= [a-z]+', "whys"),
        ('root ::= "a" "é"* tail\ntail ::= "è" | "(" tail', "aè"),
        ('root ::= [a-z]+ end\nend ::= "z" <[7]>?', "az"),
    ],
)
def test_a_part_ends_where_what_follows_could_also_continue_it_or_another(grammar, text):
    assert walker.accepts({"grammar": grammar}, text)


LETTERS, LONGEST = "abé", 5
SETS = {"[ab]": "ab", "[^a]": "bé", ".": LETTERS, "[b-é]": "bé"}
COUNTS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2)}


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def random_expression(rng, names, depth=0):
    """As GBNF, and as a function from the short sentences of each rule to its own."""
    kind = rng.choice(
        ["text", "text", "set", "name", "name", *["sequence", "sequence", "choice", "times"] * (2 - depth)]
    )
    if kind == "name" and names:
        name = rng.choice(names)
        return name, lambda known: known[name]
    if kind == "set":
        written = rng.choice(list(SETS))
        return written, lambda _: set(SETS[written])
    if kind in ("text", "name"):
        text = "".join(rng.choices(LETTERS, k=rng.randrange(4)))
        return f'"{text}"', lambda _: {text}
    (one, first), (other, second), (last, third) = (random_expression(rng, names, depth + 1) for _ in range(3))
    if kind == "sequence":
        return f"({one} {other} {last})", lambda known: joined(joined(first(known), second(known)), third(known))
    if kind == "choice":
        return f"({one} | {other})", lambda known: first(known) | second(known)
    times, (least, most) = rng.choice(list(COUNTS.items()))

    def repeated(known):
        return set().union(*list(itertools.accumulate([first(known)] * most, joined, initial={""}))[least:])

    return one + times, repeated


def random_grammar(rng):
    uses = {"root": ["root", "x", "y", "z"], "x": ["root", "x", "y", "z"], "y": ["z"], "z": []}
    rules = {name: [random_expression(rng, names)] for name, names in uses.items()}
    for name in ("root", "x"):  # so that each can end
        rules[name].append(random_expression(rng, ["y", "z"], depth=1))
    (one, first), (other, second) = (random_expression(rng, ["x", "y", "z"], depth=1) for _ in range(2))
    rules["root"].append(
        (f"{one} root {other}", lambda known: joined(joined(first(known), known["root"]), second(known)))
    )
    return "\n".join(f"{name} ::= {' | '.join(text for text, _ in rules[name])}" for name in rules), rules


def sentences_of(rules):
    known = {name: set() for name in rules}
    while known != (known := {name: set().union(*(each(known) for _, each in rules[name])) for name in rules}):
        pass
    return known["root"]


def sentences_allowed(grammar):
    walker.start({"grammar": grammar})
    spellings = {letter: tokenizer.encode(letter).ids for letter in LETTERS}
    found, waiting = set(), [("", walker._matchers._start)]
    while waiting:
        text, matcher = waiting.pop()
        if matcher.compute_bitmask()[0] >> END & 1:
            found.add(text)
        for letter, tokens in spellings.items():
            if len(text) < LONGEST and (longer := matcher.deep_copy()).try_consume_tokens(tokens) == len(tokens):
                waiting.append((text + letter, longer))
    return found


def test_a_recursive_grammar_allows_exactly_its_sentences():
    rng = random.Random(0)
    for _ in range(2 * quick.max_examples):
        grammar, rules = random_grammar(rng)
        assert sentences_allowed(grammar) == sentences_of(rules), grammar


@pytest.mark.parametrize("space", ["[ \\n]*", '| " " | "\\n" [ \\t]{0,20}'])
def test_the_inside_of_a_string_stays_one_terminal(space):
    grammar = rf"""root ::= string ws | "[" ws root ws ("," ws root)* "]" ws | "\"key\"" ws ":" root | digit+ ws
        string ::= "\"" ([^"\\] | "\\" (["\\] | "u" digit{{4}}))* "\"" ws
        digit ::= [0-9]
        ws ::= {space}"""
    assert re.search(r'^[A-Z]_\d+: "\\"" \(/\[\^.*\)\* "\\""', as_lark(grammar), re.MULTILINE)
    assert walker.accepts({"grammar": grammar}, '[ "a \\u0041"  , "key" :"key"  ] ')


def test_a_grammar_with_too_many_readings_is_still_converted():
    doubling = "".join(f"r{number} ::= r{number + 1} r{number + 1}\n" for number in range(60))
    assert as_lark(f'root ::= "(" root ")" | r0\n{doubling}r60 ::= "a"').count("r_") == 3


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('x ::= "a"', "no rule named root"),
        ("root ::= other", "the rule other is used but not defined"),
        ('root ::= "a"\nx ::= ("b"\ny ::= "c"', "in line 2, a bracket has no partner"),
        ('root ::= "a"\n\nx ::= "b', 'in line 3, " is never closed'),
        (r'root ::= "\q"', "is not a valid escape"),
        ("root ::= * x", "follows nothing"),
        ('root ::= "a"' + "?" * 200, "nested too deeply"),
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
