"""What a tool's schema says of an argument whose text does not show its type."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic_core import from_json

from kvell.text.notation import SPELLINGS, as_json

Schema = Mapping[str, Any]

PYTHON_TYPES = {"bool": "boolean", "int": "integer", "float": "number", "str": "string", "list": "array"}
PYTHON_TYPES |= {"dict": "object"}
_JSON_WORDS = {python: word for word, python in SPELLINGS.items()}
_MOST_BRANCHES = 256  # that are looked at, since a reply is read on the event loop


class Types(NamedTuple):
    names: frozenset[str] = frozenset()  # none: the schema does not say
    words: frozenset[str] = frozenset()  # the strings that it lists

    @property
    def textual(self) -> bool:
        """Whether any text but a word for null is a string, which can then be passed on before it ends."""
        return self.names - {"null"} == {"string"}

    def json(self, text: str) -> str:
        """The value that `text` stands for. What is no value of another type is a string."""
        bare = _JSON_WORDS.get(text.strip(), text.strip())
        try:
            found = type_of(from_json(bare, allow_inf_nan=False))
        except ValueError:
            return as_json(text)
        if "string" not in self.names:
            return bare if self.names or found != "string" else as_json(text)
        fits = found in self.names or (found == "integer" and "number" in self.names)
        return bare if fits and found != "string" and text not in self.words else as_json(text)


def type_of(value: object) -> str:
    return PYTHON_TYPES.get(type(value).__name__, "null")


def argument_types(parameters: Schema, key: str) -> Types:
    """Takes a schema as the client gave it, however malformed."""
    objects = list(_branches([parameters], parameters))
    listed = [each["properties"].get(key) for each in objects if isinstance(each.get("properties"), Mapping)]
    given = [each for each in listed if each is not None] or [each.get("additionalProperties") for each in objects]
    names: set[str] = set()
    words: set[str] = set()
    for branch in _branches(given, parameters):
        values = [branch["const"]] if "const" in branch else _as_list(branch.get("enum"))
        words.update(value for value in values if isinstance(value, str))
        declared = [str(name).lower() for name in _as_list(branch.get("type"))]
        names.update([PYTHON_TYPES.get(name, name) for name in declared] or map(type_of, values))
        if names and branch.get("nullable") is True:
            names.add("null")
    return Types(frozenset(names), frozenset(words))


def _branches(schemas: list[Any], root: Schema) -> Iterator[Schema]:
    """The schemas, and those that they combine or refer to."""
    waiting, seen = list(schemas), set[int]()
    while waiting and len(seen) < _MOST_BRANCHES:
        if isinstance(schema := waiting.pop(), Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting.append(_target(schema.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _as_list(schema.get(keyword))[:_MOST_BRANCHES]


def _target(reference: object, root: Schema) -> object:
    node: object = root if isinstance(reference, str) and reference.startswith("#/") else None
    for step in str(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(at): item for at, item in enumerate(node[:_MOST_BRANCHES])}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
