"""One choice of a request: turns the model's predictions into text, and decides when it ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvell.cache.keys import Key
from kvell.engine.outputs import Completion, FinishReason, TokenLogprob, Usage
from kvell.errors import KvellError
from kvell.program.step import NO_TOKEN, PAGE_TOKENS, Prediction, Sampling
from kvell.sampling.grammar import Compiled
from kvell.sampling.params import SamplingParams
from kvell.scheduler.request import Request, Terms
from kvell.speculative.drafter import Draftable
from kvell.text import TextStream

# Called on the engine's thread, so it must not block. An error is the last thing that it gets.
Listener = Callable[[list[Completion] | KvellError], None]


@dataclass(eq=False)
class Job:
    """The choices that are submitted together."""

    params: SamplingParams
    terms: Terms
    stop_tokens: frozenset[int]
    constraint: Compiled | None
    arrived_at: float
    max_waiting: int | None  # of its tenant's choices, with these
    choices: list[Choice] = field(default_factory=list)
    listener: Listener = field(init=False)  # from when it is submitted


class Choice(Draftable):
    def __init__(
        self,
        job: Job,
        prompt: Sequence[int] | Request,
        max_tokens: int,
        root: Key,
        sampling: Sampling,
        text: TextStream,
    ) -> None:
        length = prompt.prompt_tokens if isinstance(prompt, Request) else len(prompt)
        super().__init__(prompt, length + max_tokens, root, PAGE_TOKENS, job.terms, sampling.prompt_logprobs >= 0)
        self.job, self.index, self.sampling = job, len(job.choices), sampling
        self.group: int = job.choices[0].group if job.choices else self.group
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.started = False
        self.failed = False  # the logits were not finite
        self._max_tokens, self._text = max_tokens, text
        self._scores: list[TokenLogprob] = []

    @property
    def generated(self) -> int:
        return self.known - self.prompt_tokens

    def take(self, first_position: int, predictions: list[Prediction]) -> Completion | None:
        """Takes the predictions of the tokens from `first_position` on. Returns None while the prompt is scored."""
        scored = max(0, self.prompt_tokens - first_position)
        self.failed |= any(token == NO_TOKEN for token, _, _ in predictions[:scored])
        self._scores += map(TokenLogprob._make, predictions[:scored])
        if len(predictions) <= scored:
            return None
        piece = Completion(self.index, prompt_logprobs=self._scores)
        self._scores = []
        for prediction in predictions[scored:][: self._max_tokens - self.generated]:
            self.failed |= prediction[0] == NO_TOKEN
            if self.failed:
                return None
            self._add_token(prediction, piece)
            if piece.finish_reason:
                break
        if not piece.finish_reason and self.generated == self._max_tokens:
            self._finish(piece, "length")
        return piece

    def _add_token(self, prediction: Prediction, piece: Completion) -> None:
        token, params = prediction[0], self.job.params
        self.append(token)
        piece.token_ids.append(token)
        if params.logprobs is not None:
            piece.logprobs.append(TokenLogprob._make(prediction))
        if token in self.job.stop_tokens:
            if params.include_stop_str_in_output:
                piece.text += self._text.push(token, may_stop=False)
            self._finish(piece, "stop", token if token in params.stop_token_ids else None)
            return
        piece.text += self._text.push(token, may_stop=self.generated >= params.min_tokens)
        if self._text.stopped_by is not None:
            self._finish(piece, "stop", self._text.stopped_by)

    def _finish(self, piece: Completion, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        piece.text += self._text.finish()
        piece.finish_reason, piece.stop_reason = reason, stop_reason
        assert self.reuse
        piece.usage = Usage(self.prompt_tokens, self.generated, self.reuse.tokens, self.reuse.by_tier, self.reuse.miss)
