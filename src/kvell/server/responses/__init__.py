"""/v1/responses: OpenAI's Responses API, without stored state."""

from kvell.server.responses.request import ResponsesBody, translate

__all__ = ["ResponsesBody", "translate"]
