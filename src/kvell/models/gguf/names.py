"""What the names of GGUF files say: which are parts of one model, and which model a tag such as Q4_K_M means."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from kvell.errors import ModelError

USUAL_TAGS = ("Q4_K_M", "Q8_0")  # in llama.cpp's order of preference

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.ASCII | re.IGNORECASE | re.DOTALL)
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|(^|[-_.])imatrix(\.gguf)$|^imatrix|^\._", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4)\w*)(?=[-.])", re.ASCII | re.IGNORECASE)
_LISTED = 40


def parts_of(name: str) -> list[str]:
    """The names of all parts of the model that has this one."""
    if not (match := _PART.fullmatch(name)) or not (count := int(match["count"])):
        return [name]
    return [f"{match['stem']}-{number:05}-of-{count:05}{match['suffix']}" for number in range(1, count + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each. Projectors, importance matrices and separate heads do not count."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({parts_of(name)[0] for name in files if not _NOT_A_MODEL.search(PurePosixPath(name).name)})


def tag_of(model: str) -> str:
    """The whole name, if no part of it names a type."""
    return [model, *_TAG.findall(model)][-1]


def exactly_tagged(models: list[str], tag: str) -> list[str]:
    """A tag may also be a file's name."""
    return [model for model in models if tag.lower() in (tag_of(model).lower(), model.lower())]


def _tagged(models: list[str], tag: str) -> list[str]:
    """One that fits exactly wins, so Q4_K_M is not UD-Q4_K_M if both exist."""
    within = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    return exactly_tagged(models, tag) or [model for model in models if within.search(model)]


def choose(models: list[str], tag: str | None, repository: str) -> str:
    """Without a tag, a usual one, or else the only model."""
    tags = [tag] if tag else USUAL_TAGS
    found = next(filter(None, (_tagged(models, each) for each in tags)), models if len(models) == 1 and not tag else [])
    if len(found) == 1:
        return found[0]
    if found:
        raise ModelError(f"several files of {repository} fit; name one as {repository}:FILE, of {listing(found)}")
    if not models:
        raise ModelError(f"{repository} has no GGUF model, so it has no tags; name it without :{tag}")
    offered = listing(sorted({*map(tag_of, models)}))
    raise ModelError(
        f"{repository} has no {' or '.join(tags)} file; name it as {repository}:TAG, with one of {offered}"
    )


def only_model(folder: Path) -> Path | None:
    """Of a folder with GGUF files and no safetensors. Large models lie one folder further down, as on the Hub."""
    if any(folder.glob("*.safetensors")):
        return None
    models = models_among(path.name for path in folder.glob("*"))
    models = models or models_among(str(path.relative_to(folder)) for path in folder.glob("*/*.gguf"))
    if len(models) > 1:
        raise ModelError(f"{folder} holds {len(models)} GGUF models; name one of its files: {listing(models)}")
    return folder / models[0] if models else next(folder.glob("*.gguf"), None)  # reading that says what it is


def listing(names: list[str]) -> str:
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:_LISTED])
    return shown + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")
