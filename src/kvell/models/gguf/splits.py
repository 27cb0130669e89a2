"""A model in several GGUF files, as one header."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kvell.errors import ModelError
from kvell.models.gguf.file import Header, read_header
from kvell.models.gguf.names import parts_of
from kvell.models.settings import brief

_ONE_SPLIT = "use the parts of one split, under the names that it gave them"


def read_model_header(path: Path, header_of: Callable[[Path], Header] = read_header) -> Header:
    """`path` is any part. The result has the first's path and metadata, and the tensors of all."""
    paths = [path.with_name(name) for name in parts_of(path.name)]
    first = header_of(paths[0])
    if (count := first.metadata.count("split.count", 1, minimum=0) or 1) != len(paths):
        example = f"NAME-00001-of-{count:05}.gguf"
        raise ModelError(f"{paths[0]} is a part of a model in {count} files; name them as the split did ({example})")
    whole = replace(first, tensors={}, unknown_types={})
    for number, part in enumerate(paths):
        header = header_of(part) if number else first
        if (stated := header.metadata.count("split.no", 0, minimum=0)) != number:
            raise ModelError(f"{part} says that it is part {stated + 1}; {_ONE_SPLIT}")
        for name in {*header.tensors, *header.unknown_types} & {*whole.tensors, *whole.unknown_types}:
            raise ModelError(f"{part} holds {brief(name)}, as an earlier part does; {_ONE_SPLIT}")
        whole.tensors.update(header.tensors)
        whole.unknown_types.update(header.unknown_types)
    found = len(whole.tensors) + len(whole.unknown_types)
    if count > 1 and (stated := first.metadata.count("split.tensors.count", found, minimum=0)) != found:
        raise ModelError(f"{first.path} and its other parts hold {found} tensors, not {stated}; {_ONE_SPLIT}")
    return whole
