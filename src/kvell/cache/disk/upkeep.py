"""Listing and checking a cache folder. Both are safe while servers use it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvell.cache.disk import page_file
from kvell.cache.disk.folder import Folder, key_of
from kvell.cache.keys import Space
from kvell.cache.tier import DamagedPageError


class Summary(NamedTuple):
    space: Space
    about: dict[str, str]
    pages: int
    size: int  # bytes
    last_used: float  # seconds since 1970


class Finding(NamedTuple):
    path: Path
    fault: str | None  # None if the file is sound
    newer: bool = False  # a later release wrote it, so it may well be sound


def summarise(folder: Folder) -> Iterator[Summary]:
    for space in folder.spaces():
        if files := [entry.status for entry in folder.entries(space) if not entry.partial]:
            # Setting a file's stamp sets its ctime to the true time.
            size, last_used = sum(file.st_size for file in files), max(file.st_ctime for file in files)
            yield Summary(space, folder.about(space), len(files), size, last_used)


def check(folder: Folder) -> Iterator[Finding]:
    for entry in (entry for space in folder.spaces() for entry in folder.entries(space) if not entry.partial):
        path = Path(entry.path)
        try:
            page_file.read(path, key_of(entry.path))
        except FileNotFoundError:  # evicted meanwhile
            continue
        except OSError as error:
            yield Finding(path, error.strerror)
        except DamagedPageError as error:
            yield Finding(path, str(error), isinstance(error, page_file.NewerFormatError))
        else:
            yield Finding(path, None)
