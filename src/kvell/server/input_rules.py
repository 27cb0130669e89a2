"""Lark rules for a custom tool's input as it stands within a JSON string, where a newline is written `\\n`.

The model writes the input as a function's argument, so each literal and pattern of the tool's grammar is rewritten.
`quote` is the one that the string stands between: JSON's, Python's other one, or none in formats that escape nothing.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from pydantic_core import SchemaError, SchemaValidator, core_schema

from kvell.effort import checkpoint
from kvell.errors import RequestError
from kvell.server.json_rules import quoted
from kvell.text.notation import escaped

_LONGEST = 32_768  # characters in a grammar
_ESCAPED = "\\\n\r\t\b\f"  # and the quote. Other control characters are never written
_NEVER_PLAIN = {'"': r'"\\\x00-\x1f', "'": r"'\\\x00-\x08\x0b-\x1f"}  # LFM2's template has bare newlines and tabs
_IGNORED = "%ignore"
_ASCII = {r"\d": "[:digit:]", r"\w": "[:word:]"}

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_LARK = re.compile(
    rf"""(?P<skipped>[^\S\n]+|(?://|\#).*|->[ \t]*\w+|\n)
    |(?P<head>[?!]?(?P<defined>[A-Za-z_]\w*+)(?:\.-?\d+)?[ \t]*:)
    |%import[ \t]+common(?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|[ \t]*\((?P<several>[\w\s,]*)\))
    |(?P<ignore>%ignore\b)
    |(?P<item>{_STRING}(?:i|[ \t]*\.\.[ \t]*{_STRING})?|/(?:\\.|[^/\\])++/[imsu]*|[A-Za-z_]\w*)
    |(?P<sign>[|()\[\]*+?]|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{{[\d, ]+\}})""",
    re.VERBOSE,
)
_ATOM = r"\\[xuUpP]\{[^}]*+\}|\\x\w\w|\\u\w{4}|\\U\w{8}|\\[pP]\w|\\[^0-9bBAzZ]|\[\^?+\]?+(?:\\.|\[:\w++:\]|[^]\\])*+\]"
_ATOM += r"|[^()[|*+?^$\\]"
_REGEX = re.compile(
    rf"""(?P<anchor>[$^]|\\[AzZ])
    |(?P<count>[*+?]|\{{\d+(?:,\d*)?\}})\??
    |\(\?(?P<on>[imsu]*)(?:-(?P<off>[imsu]+))?(?P<scope>[:)])
    |(?P<open>\((?:\?P?<\w+>|(?!\?)))
    |(?P<sign>[|)])
    |(?P<atom>{_ATOM})""",
    re.VERBOSE | re.DOTALL,
)
_RUN = re.compile(rf"/\(?(?P<atom>{_ATOM})(?P<count>[*+])\)?/(?P<flags>\w*)", re.DOTALL)

_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"([0-9]+[eE][+-]?[0-9]+|{_DECIMAL}([eE][+-]?[0-9]+)?)"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"({_FLOAT}|[0-9]+)"}
_COMMON = {  # what Lark's `%import common` gives
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _NUMBERS.items()},
    "DECIMAL": _DECIMAL,
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}


def input_rules(syntax: str, definition: str, prefix: str, field: str, quote: str) -> tuple[str, list[str]]:
    """The name to start from, and the lines of its rules, whose names begin with `prefix`. Raises `RequestError`."""
    try:
        if len(definition) > _LONGEST:
            raise ValueError(f"it is longer than {_LONGEST} characters")
        if syntax not in ("lark", "regex"):
            raise ValueError("its syntax must be lark or regex")
        return _rules(_definitions(definition) if syntax == "lark" else {"start": [f"/{definition}/"]}, prefix, quote)
    except ValueError as error:
        raise RequestError(f"The grammar of {field} cannot be enforced: {error}.", field) from None


def matching(pattern: str, quote: str) -> str:
    """A terminal for the texts that `pattern` matches whole. Raises `ValueError`."""
    return _pattern(pattern, "", quote) if quote else f"/{pattern}/"


def searching(pattern: str, quote: str) -> str:
    """A terminal for the texts in which a schema's `pattern` is found. Raises `ValueError`."""
    pieces = list(_pieces(_REGEX, pattern))
    anchors = {piece[0] for piece in pieces if piece["anchor"]}
    before, after = ("" if anchors & sides else "(?s:.*)" for sides in ({"^", r"\A"}, {"$", r"\z", r"\Z"}))
    narrowed = "".join(_in_ascii(piece[0]) if piece["atom"] else piece[0] for piece in pieces)
    return _pattern(f"{before}(?:{narrowed}){after}", "", quote)


def _in_ascii(atom: str) -> str:
    """A schema's patterns are JavaScript's, whose digits and word characters are ASCII's."""
    if atom in _ASCII:
        return f"[{_ASCII[atom]}]"
    return re.sub(r"(?s)\\.", lambda found: _ASCII.get(found[0], found[0]), atom)


def _pieces(syntax: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    at = 0
    while at < len(text):
        checkpoint()
        if not (piece := syntax.match(text, at)):
            raise ValueError(f"what begins {text[at : at + 30]!r} is invalid or unsupported")
        yield piece
        at = piece.end()


def _definitions(grammar: str) -> dict[str, list[str]]:
    """The items and signs of each rule and terminal."""
    definitions: dict[str, list[str]] = {}
    body: list[str] = []
    for piece in _pieces(_LARK, grammar):
        if piece["head"]:
            body = definitions[piece["defined"]] = []
        elif piece["ignore"]:
            body = definitions.setdefault(_IGNORED, [])
            body += ["|"] * bool(body)
        elif piece["item"] or piece["sign"]:
            body.append(piece[0])
        elif not piece["skipped"]:
            for name in re.findall(r"\w+", piece["one"] or piece["several"]):
                if name not in _COMMON:
                    raise ValueError(f"common.{name:.40} is not supported")
                definitions[piece["alias"] or name] = [f"/{_COMMON[name]}/"]
    return definitions


def _rules(definitions: dict[str, list[str]], prefix: str, quote: str) -> tuple[str, list[str]]:
    """The lexer never goes back, and all escapes begin alike, so it cannot end `.*` before the `\\n` that follows.

    Without recursion, everything therefore becomes one terminal. With it, such runs are taken apart at escapes.
    """
    uses = {name: {item for item in body if re.match(r"\w", item)} for name, body in definitions.items()}
    if missing := {"start"}.union(*uses.values()) - definitions.keys():
        raise ValueError(f"it does not define {min(missing):.40}")
    try:
        TopologicalSorter(uses).prepare()
        rules = set()
    except CycleError:
        rules = {name for name in definitions if not name.isupper()}
    names = {name: f"{prefix}_{number}" for number, name in enumerate(definitions)}
    names = {name: ours if name in rules else ours.upper() for name, ours in names.items()}
    ignored = f" {names[_IGNORED]}*" if _IGNORED in names else ""

    def rewritten(item: str, owner: str) -> str:
        if not re.match(r'["/\w]', item):
            return item
        alone = definitions[item][0] if item.isupper() and len(definitions.get(item, ())) == 1 else item
        if owner in rules and (run := _RUN.fullmatch(alone)):
            plain, escapes = _atom(run["atom"], run["flags"], quote)
            text = f"(/{plain}+/ | /{escapes}/){run['count']}" if escapes else f"/{plain}{run['count']}/"
        else:
            text = names[item] if item in names else _terminal(item, quote)
        between_terminals = not owner.isupper() and owner != _IGNORED and (item.isupper() or item not in names)
        return f"({text}{ignored if between_terminals else ''})"

    bodies = {name: " ".join(rewritten(item, name) for item in body) for name, body in definitions.items()}
    bodies["start"] = f"{ignored} ({bodies['start']})" if ignored else bodies["start"]
    return names["start"], [f"{names[name]}: {body or quoted('')}" for name, body in bodies.items()]


def _terminal(item: str, quote: str) -> str:
    if item.startswith("/"):
        pattern, _, flags = item[1:].rpartition("/")
        return _pattern(pattern, flags, quote)
    first, *last = (_literal(text) for text in re.findall(_STRING, item))
    if last:
        return _pattern(f"[{_spelled(first)}-{_spelled(last[0])}]", "", quote)
    if item.endswith("i"):
        return _pattern(_spelled(first), "i", quote)
    return quoted(escaped(first, quote))


def _literal(text: str) -> str:
    value: str = json.loads(
        re.sub(r"\\.", lambda found: r"\u00" if found[0] == r"\x" else found[0], text), strict=False
    )
    value.encode()  # an escape can spell half of a surrogate pair
    return value


def _spelled(text: str) -> str:
    return "".join(character if character.isalnum() else rf"\x{{{ord(character):x}}}" for character in text)


def _pattern(pattern: str, flags: str, quote: str) -> str:
    result, scopes = [], [flags]
    for piece in _pieces(_REGEX, pattern):
        if piece["atom"]:
            result.append(f"(?:{'|'.join(filter(None, _atom(piece[0], scopes[-1], quote)))})")
        elif piece["open"] or piece["scope"]:
            changed = "".join(sorted({*scopes[-1], *(piece["on"] or "")} - {*(piece["off"] or "")}))
            if piece["scope"] == ")":
                scopes[-1] = changed
            else:
                scopes.append(changed)
                result.append("(?:")
        elif piece[0] == ")" and len(scopes) == 1:
            raise ValueError("a pattern has a ) too many")
        elif not piece["anchor"]:  # the whole input must match in any case
            scopes = scopes[:-1] if piece[0] == ")" else scopes
            result.append(piece["count"] or piece[0])
    return f"/(?:{''.join(result)})/"


@lru_cache(1024)
def _atom(atom: str, flags: str, quote: str) -> tuple[str, str]:
    """Of what matches one character: a pattern for those that are written as they are, and one for its escapes."""
    if atom == ".":
        atom = r"[\s\S]" if "s" in flags else r"[^\n]"
    elif len(atom) == 1:
        atom = _spelled(atom)
    else:  # it will stand between slashes, on one line, and a bracket in a class is only a bracket
        inner = re.sub(r"(?s)\\.|\[:\w+:\]|[/\n\r[]", lambda found: _in_class(found[0]), atom.removeprefix("["))
        atom = f"[{inner}" if atom.startswith("[") else inner
    case = "i" if "i" in flags else ""
    if not quote or len(atom) == 1:
        return f"(?{case}:{atom})", ""
    try:  # pydantic's patterns are Rust's, as llguidance's are
        matcher = SchemaValidator(core_schema.str_schema(pattern=f"(?{case}:{atom})"))
    except SchemaError:
        raise ValueError(f"{atom!r:.60} is not a valid pattern") from None
    escapes = (_spelled(escaped(each, quote)) for each in quote + _ESCAPED if matcher.isinstance_python(each))
    return f"(?{case}:[{atom}&&[^{_NEVER_PLAIN[quote]}]])", "|".join(escapes)


def _in_class(piece: str) -> str:
    return _spelled(piece[-1]) if piece[-1] in "/\n\r[" else piece
