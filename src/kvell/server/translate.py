"""The steps from a request body to the engine's terms that several routes share."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kvell.errors import RequestError
from kvell.sampling.params import SamplingParams
from kvell.server.schemas import GenerationBody, SamplingFields, TemplateFields

_SET_BY_THE_REQUEST = ("self", "messages", "tools", "add_generation_prompt", "continue_final_message")


def sampling_params(
    body: GenerationBody, *, default_max_tokens: int | None, logprobs: int | None, prompt_logprobs: int | None = None
) -> SamplingParams:
    if body.best_of not in (None, body.n):
        raise RequestError(f"best_of is supported only when it equals n ({body.n}).", "best_of")
    limits = (body.max_completion_tokens, body.max_tokens, default_max_tokens)
    return SamplingParams(
        **{name: getattr(body, name) for name in SamplingFields.model_fields},
        max_tokens=next((limit for limit in limits if limit is not None), None),
        logit_bias={_bias_token(key): bias for key, bias in body.logit_bias.items() if bias is not None},
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
    )


def template_arguments(body: TemplateFields) -> dict[str, Any]:
    for name in _SET_BY_THE_REQUEST:
        if name in body.chat_template_kwargs:
            raise RequestError(f"chat_template_kwargs must not set {name}.", "chat_template_kwargs")
    effort = body.reasoning_effort
    return {
        **({"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}),
        **body.chat_template_kwargs,
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
    }


def check_length(prompt: Sequence[int], context: int, field: str) -> None:
    """The engine checks this too, but /render never reaches it, and a batch should fail at its first long prompt."""
    if not prompt:
        raise RequestError("The prompt is empty; it needs at least one token.", field)
    if len(prompt) > context:
        # Clients recognise an overflow by "maximum context length".
        message = f"This model's maximum context length is {context} tokens. The prompt has {len(prompt)}. Shorten it."
        raise RequestError(message, field)


@contextmanager
def renamed(**names: str) -> Iterator[None]:
    """Makes an error about one of our fields speak of the caller's field instead."""
    try:
        yield
    except RequestError as error:
        ours = re.split(r"[.\[]", error.param or "")[0]
        if ours not in names:
            raise
        message = re.sub(rf"^{re.escape(error.param or '')}\b", names[ours], str(error))
        raise RequestError(message, names[ours]) from None


def _bias_token(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise RequestError(f"logit_bias keys must be integer token ids, not {key!r:.40}.", "logit_bias") from None
