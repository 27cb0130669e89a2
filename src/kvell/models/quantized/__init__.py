"""Readers of quantised safetensors."""
