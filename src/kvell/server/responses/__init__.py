"""/v1/responses: OpenAI's Responses API, without stored state."""

from kvell.server.responses.request import ResponsesBody, count_tokens, translate
from kvell.server.responses.writer import answer_overflow

__all__ = ["ResponsesBody", "answer_overflow", "count_tokens", "translate"]
