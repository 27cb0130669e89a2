"""Kvell: an LLM server built around its KV cache."""
