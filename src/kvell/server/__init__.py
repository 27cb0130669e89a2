"""The HTTP server: OpenAI's and Anthropic's APIs and vLLM's extensions over one engine."""

from kvell.server.cluster import Cluster
from kvell.server.runner import serve
from kvell.server.settings import ServerSettings

__all__ = ["Cluster", "ServerSettings", "serve"]
