"""Runs a model description on a device."""
