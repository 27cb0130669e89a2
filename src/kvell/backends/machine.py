"""The machine's limits, which the back ends share with `kvell.ops`."""

from kvell.machine import available_memory, usable_cores

__all__ = ["available_memory", "usable_cores"]
