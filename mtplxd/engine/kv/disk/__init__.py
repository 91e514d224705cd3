"""The prefix cache on disk. docs/disk-cache.md describes it."""
