"""Sends each request to the replica that has its prefix. docs/events.md describes the public names."""

from kvell.router.events import Layer
from kvell.router.index import PrefixIndex

__all__ = ["Layer", "PrefixIndex"]
