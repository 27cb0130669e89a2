"""Walking a constraint token by token, without a model."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvell.sampling.matcher import Matchers

END = 0


def byte_tokenizer(end="<|end|>"):
    """A token for each byte, after END."""
    pieces = [end, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:1])
    return tokenizer


class Walker:
    """What a worker does, in this process. Faults are `ValueError`s."""

    def __init__(self, tokenizer):
        self._tokenizer, self._matchers = tokenizer, Matchers()
        self._matchers.load(tokenizer.to_str(), tokenizer.get_vocab_size(), [END])

    def start(self, constraint):
        """The tokens that may come first."""
        return _tokens(self._matchers.compile(json.dumps(constraint)))

    def take(self, token):
        """The tokens that may follow this one."""
        return _tokens(self._matchers.masks([(0, [token], [])], [])[0])

    def accepts(self, constraint, text):
        allowed = self.start(constraint)
        for token in self._tokenizer.encode(text).ids:
            if token not in allowed:
                return False
            allowed = self.take(token)
        return END in allowed


def _tokens(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()
