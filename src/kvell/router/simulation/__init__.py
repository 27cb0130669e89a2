"""Replays a trace through the real cache, scheduler and routing policy, with a cost model in place of the model."""
