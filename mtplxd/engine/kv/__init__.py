"""The KV caches: their memory, and their reuse between requests."""
