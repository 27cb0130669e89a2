"""A model as every back end and the cache see it: its blocks, and the memory, cost and identity that follow."""
