"""The HTTP server: OpenAI's API and vLLM's extensions over one engine."""

from kvell.server.app import create_app
from kvell.server.runner import serve

__all__ = ["create_app", "serve"]
