"""Checkpoints as files: finding, downloading and reading them. Nothing here imports MLX."""
