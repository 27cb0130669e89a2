"""Speculative sampling over any causal model, without the scheduler or the prefix cache."""
