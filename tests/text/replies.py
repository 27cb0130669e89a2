"""Parsing a reply that comes in pieces."""

import json

from kvell.text.reply import ReplyParser, merge


def parse(expected, pieces, cut_short=False):
    parser = ReplyParser(expected)
    parts = [part for piece in pieces[:-1] for part in parser.push(piece)]
    parts += parser.push(pieces[-1], last=True, cut_short=cut_short)
    return merge(parts), parser.calls, parser.call_is_open


def cut_at_random(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(40)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def read(expected, text):
    """The parts of a complete reply, with arguments as values. One character at a time gives the same."""
    parts, _, call_is_open = whole = parse(expected, [text])
    assert parse(expected, [*text, ""]) == whole
    assert not call_is_open
    return [(kind, json.loads(value) if kind == "arguments" else value) for kind, value in parts]
