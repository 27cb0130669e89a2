"""Progress on standard error: a bar on a terminal, and elsewhere a line of the log now and then."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from kvell.backends.base import Progress

logger = logging.getLogger("kvell")

_LINE_SECONDS = 5


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """Nothing shows before the first call."""
    last_line, stack = time.monotonic(), ExitStack()

    def log(done: int, total: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _LINE_SECONDS:
            logger.info("%s: %d%%", title, 100 * done // total)
            last_line = time.monotonic()

    @cache
    def bar() -> Progress:
        from rich import console, progress  # slow to import, and a service never needs it

        shown = progress.Progress(console=console.Console(stderr=True), transient=True, redirect_stdout=False)
        task = stack.enter_context(shown).add_task(title)
        return lambda done, total: shown.update(task, completed=done, total=total)

    with stack:
        yield (lambda done, total: bar()(done, total)) if sys.stderr and sys.stderr.isatty() else log
