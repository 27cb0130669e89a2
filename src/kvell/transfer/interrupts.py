"""How calls survive Ctrl-C, which Python raises in the main thread between almost any two steps.

Calls that move data stay on the caller's thread, whose GPU stream they use. They hold only built-in locks, released by
`with` or by the first step of a `finally`, which no interrupt can skip. A `Condition` or a context manager that is
written in Python gives no such promise. All other calls are `sheltered`.
"""

import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def sheltered(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs off the main thread. An interrupt ends the caller's wait, and the call goes on to its end."""

    @wraps(call)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
            return call(*arguments, **keywords)
        results: list[Result] = []
        errors: list[BaseException] = []

        def work() -> None:
            try:
                results.append(call(*arguments, **keywords))
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=work, name="kvell-transfer-call", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            if thread.ident is None:  # no thread can be had, as in an exit handler
                return call(*arguments, **keywords)
        thread.join()
        if errors:
            raise errors.pop()
        return results[0]

    return run
