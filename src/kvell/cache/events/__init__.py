"""Tells routers which pages each tier holds, in the form of vLLM's KV events."""
