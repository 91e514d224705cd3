"""The engine: one model's thread, its scheduler, its runner and its KV caches."""
