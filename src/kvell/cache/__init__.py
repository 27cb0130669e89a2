"""KV pages: who holds them, what they contain, and which go first."""
