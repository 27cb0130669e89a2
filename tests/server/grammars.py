"""Following a grammar on a vocabulary of single bytes and the markers of calls."""

import random
from functools import cache
from types import SimpleNamespace

from tokenizers import AddedToken

from kvell.errors import RequestError
from kvell.sampling.params import SamplingParams
from kvell.server.enforce import constrained, constrained_reply
from kvell.server.schemas import TemplateFields
from kvell.server.tools import toolbox
from kvell.text.calls import GEMMA_THINK, GLM, GRANITE, HARMONY, HERMES, LLAMA, MISTRAL, MISTRAL_ARGS
from kvell.text.reply import Expected
from tests.support.constraints import END, Walker, byte_tokenizer
from tests.support.templates import FRAMED

FORMATS = [HERMES, LLAMA, GRANITE, MISTRAL, MISTRAL_ARGS, GLM, *FRAMED]
MARKERS = sorted(
    {"<think>", "</think>", *GEMMA_THINK.markers, *(marker for form in FORMATS for marker in form.markers)}
)


@cache
def vocabulary(kind, channels=None):
    """With channels, the usual end token ends only a message."""
    tokenizer = byte_tokenizer("<|call|>") if channels else byte_tokenizer()
    markers = [] if kind == "text" else HARMONY.markers if channels else MARKERS
    tokenizer.add_tokens([AddedToken(marker, special=kind == "special") for marker in markers])
    return tokenizer, Walker(tokenizer), {marker: tokenizer.token_to_id(marker) for marker in markers}


class Compiler:
    """As much of an engine as enforcing needs. It keeps what it was asked to compile."""

    def __init__(self, form=HERMES, kind="special"):
        self._form = form
        self._words, self._walker, added = vocabulary(kind)
        self.tokenizer, self.tries = SimpleNamespace(added_ids=added), []

    def check_constraint(self, params):
        self.tries.append(dict(params.structured_outputs))
        try:
            self._walker.start(self.tries[-1])
        except ValueError as error:
            raise RequestError(str(error), "structured_outputs") from None

    def answer(self, constraint):
        constrained(self, SamplingParams(), constraint)
        return self

    def reply(self, tools, choice="required", answer=None):
        box = toolbox(TemplateFields(tools=tools, tool_choice=choice))
        constrained_reply(
            self, SamplingParams(), Expected(calls=self._form, forced=box.forced, parallel=False), box, answer
        )
        return self

    def takes(self, text):
        """Whether the last grammar allows all of `text`, and the end after it."""
        return self._walker.accepts(self.tries[-1], text)

    def takes_call(self, arguments, name="f"):
        return self.takes(self._form.write([{"name": name, "arguments": arguments}]))

    def sample(self, seed, hint=str):
        """A random text of the last grammar. It leans to what closes a value, so that it ends.

        `hint` gives a text that is then followed for as long as the grammar allows.
        """
        options, rng, tokens, hinted = self._walker.start(self.tries[-1]), random.Random(seed), [], []
        closers = set(self._words.encode('"]},').ids)
        while END not in options:
            closing = [token for token in options if token in closers]
            if (hinted := hinted or self._words.encode(hint()).ids) and hinted[0] in options:
                tokens.append(hinted.pop(0))
            else:
                hinted = []
                tokens.append(rng.choice(closing if closing and rng.random() < 0.4 else options))
            options = self._walker.take(tokens[-1])
        return self._words.decode(tokens, False)
