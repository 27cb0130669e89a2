"""Reading the request types of the OpenAI and Anthropic SDKs."""

import types
import typing

from typing_extensions import get_type_hints, is_typeddict


def alternatives(hint):
    """The types that a value may have, through unions and lists."""
    origin = typing.get_origin(hint)
    if origin in (None, typing.Literal, dict):
        return [hint]
    return [inner for argument in typing.get_args(hint) for inner in alternatives(argument)]


def objects(hint):
    return list(filter(is_typeddict, alternatives(hint)))


def field(typed_dict, name):
    return get_type_hints(typed_dict)[name]


def example(hint, depth=0):
    """A value with every field set, each to the first of its alternatives."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if is_typeddict(hint):
        return {name: example(inner, depth + 1) for name, inner in get_type_hints(hint).items() if depth < 8}
    if origin in (typing.Union, types.UnionType):
        return example(arguments[0], depth)
    if origin is typing.Literal:
        return arguments[0]
    if origin is dict:
        return {}
    if origin:
        return [example(arguments[0], depth)]
    return {str: "x", int: 1, float: 1.0, bool: True}.get(hint, {})
