"""The calls and types of KTransformers' `balance_serve`, as an adapter over our scheduler and cache."""
