import re

from hypothesis import given, settings
from hypothesis import strategies as st

from kvell.text import TextStream
from kvell.text.stream import Reasoning

quick = settings(max_examples=300, deadline=None, derandomize=True, database=None)
ALPHABET = "at he🦊"


def pushed(stream, tokens, **options):
    return [stream.push(token, **options) for token in tokens]


@quick
@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 49_200), max_size=20), skip=st.booleans())
def test_any_tokens_give_the_decoded_text(byte_level, tokens, skip):
    stream = TextStream(byte_level, byte_level.encode("Hi"), skip_special_tokens=skip)
    assert "".join(pushed(stream, tokens)) + stream.finish() == byte_level.decode(tokens, skip)


@quick
@given(text=st.text(ALPHABET, max_size=20), cut=st.integers(1, 20))
def test_sentencepiece_output_continues_the_prompt(sentencepiece, text, cut):
    tokens = sentencepiece.encode(text)
    before = TextStream(sentencepiece, ())
    after = TextStream(sentencepiece, tokens[:cut])
    pieces = pushed(before, tokens[:cut]) + pushed(after, tokens[cut:])
    assert "".join(pieces) + after.finish() == sentencepiece.decode(tokens)


@quick
@given(
    text=st.text(ALPHABET, max_size=30),
    stops=st.lists(st.text(ALPHABET, min_size=1, max_size=4), max_size=4),
    include=st.booleans(),
)
def test_stop_strings_agree_with_a_search_after_each_character(byte_level, text, stops, include):
    wanted, match = text, None
    for end in range(len(text) + 1):
        if match := max((stop for stop in stops if text[:end].endswith(stop)), key=len, default=None):
            wanted = text[: end if include else end - len(match)]
            break
    stream = TextStream(byte_level, [1], stop=stops, include_stop=include)
    assert "".join(pushed(stream, byte_level.encode(text))) + stream.finish() == wanted
    assert stream.stopped_by == match


def test_only_a_possible_stop_string_is_held_back(byte_level):
    stream = TextStream(byte_level, [1], stop=["e two four"])
    assert pushed(stream, byte_level.encode("one two three")) == ["on", "", "e two thre"]
    assert stream.finish() == "e"
    assert stream.finish() == ""


def test_a_stop_string_counts_only_where_it_ends_after_the_minimum(byte_level):
    early, late = byte_level.encode("one two"), byte_level.encode(" three two")
    stream = TextStream(byte_level, [1], stop=["two"])
    assert "".join(pushed(stream, early, may_stop=False) + pushed(stream, late)) == "one two three "
    stream = TextStream(byte_level, [1], stop=["two three"])
    assert "".join(pushed(stream, early, may_stop=False) + pushed(stream, late)) == "one "


def test_a_character_is_sent_whole_or_marked_as_cut(byte_level):
    *start, last = byte_level.encode("🦊")
    whole, cut = TextStream(byte_level, [1]), TextStream(byte_level, [1])
    assert pushed(whole, [*start, last]) == [""] * len(start) + ["🦊"]
    assert not any(pushed(cut, start))
    assert cut.finish() == "\ufffd"


def test_a_prompt_may_end_inside_a_character(byte_level):
    *start, last = byte_level.encode("a🦊")
    assert TextStream(byte_level, start).push(last) == "🦊"
    assert pushed(TextStream(byte_level, start), byte_level.encode("b")) == ["b"]


@quick
@given(
    before=st.sampled_from(["", "\n", "<t>", " <t>", "<", "<t"]),
    pieces=st.lists(st.sampled_from(["a", "t", " ", "\n", "</", "</t>", "<t>", "he"]), max_size=12),
    stop=st.sampled_from(["a", "\n", "t>", "<", "he a"]),
    begun=st.booleans(),
)
def test_stop_strings_count_only_after_the_reasoning_and_its_space(byte_level, before, pieces, stop, begun):
    text = before + "".join(pieces)
    thought = re.match(r"(?s).*?(</t>\s*|\Z)" if begun else r"(?s)\s{0,8}<t>.*?(</t>\s*|\Z)|\s*(<t?)?\Z|", text)[0]
    stream = TextStream(byte_level, [1], stop=[stop], reasoning=Reasoning("<t>", "</t>", begun))
    got = "".join(pushed(stream, byte_level.encode(text))) + stream.finish()
    assert got == thought + text[len(thought) :].partition(stop)[0]
