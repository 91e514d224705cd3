"""The caches of models that run on MLX's operations."""
