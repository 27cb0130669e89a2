"""Config and weights in, one decoder description out."""

from kvell.models.hub import find_model
from kvell.models.model import Model, load_model

__all__ = ["Model", "find_model", "load_model"]
