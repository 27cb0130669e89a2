"""/v1/messages: Anthropic's Messages API."""

from kvell.server.messages.request import CountTokensBody, MessagesBody, count_tokens, translate

__all__ = ["CountTokensBody", "MessagesBody", "count_tokens", "translate"]
