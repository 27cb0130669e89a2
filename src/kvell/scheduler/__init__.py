"""Which tokens run next. Pure policy: no model and no tensors."""
