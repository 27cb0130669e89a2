"""Speculative decoding. The names here are the public library; the modules beside `library` serve the engine."""

from kvell.speculative.library.model import KVCacheModel
from kvell.speculative.library.sample import speculative_sample

__all__ = ["KVCacheModel", "speculative_sample"]
