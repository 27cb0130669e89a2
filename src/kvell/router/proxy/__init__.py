"""The streaming proxy behind `kvell route` and `kvell fleet`. docs/router.md describes what it does."""
