"""Which tokens run next, and in which pages.

The modules here are pure policy: no model and no tensors. The public names let an outside runner drive that policy;
docs/library/scheduler.md describes them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvell.scheduler.protocol.adapter import create_scheduler
    from kvell.scheduler.protocol.messages import BatchQueryTodo, InferenceContext, QueryAdd, QueryUpdate, SampleOptions
    from kvell.scheduler.protocol.settings import ModelSettings, Settings

__all__ = [
    "BatchQueryTodo",
    "InferenceContext",
    "ModelSettings",
    "QueryAdd",
    "QueryUpdate",
    "SampleOptions",
    "Settings",
    "create_scheduler",
]

# Imported on first use, because the engine imports this package and needs none of them.
_HOMES = dict.fromkeys(__all__, "messages") | {
    "ModelSettings": "settings",
    "Settings": "settings",
    "create_scheduler": "adapter",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvell.scheduler' has no attribute {name!r}")
    return getattr(import_module(f"kvell.scheduler.protocol.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
