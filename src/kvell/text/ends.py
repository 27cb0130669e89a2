"""The tokens that end an answer."""

from __future__ import annotations

from collections.abc import Set

from kvell.text.calls import format_of
from kvell.text.template import ChatTemplate
from kvell.text.tokenizer import Tokenizer


def end_tokens(configured: Set[int], tokenizer: Tokenizer, template: ChatTemplate) -> frozenset[int]:
    """Checkpoints often leave out the one that follows a call, and the model would then invent its result."""
    ends = {*configured, tokenizer.eos_token_id}
    if form := format_of(template.source(for_tools=True)):
        ends.update(map(tokenizer.added_ids.get, form.turn_ends))
        if form.channels:
            ends.discard(tokenizer.added_ids.get(form.channels.end))
    return frozenset(token for token in ends if token is not None)
