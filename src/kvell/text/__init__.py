"""Text in and out of a model: tokens, chat templates, and streams that end at stop strings."""

from kvell.text.stream import TextStream
from kvell.text.template import ChatTemplate
from kvell.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "TextStream", "Tokenizer"]
