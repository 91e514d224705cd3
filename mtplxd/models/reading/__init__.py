"""Makes of a checkpoint what transformers would, where mlx-lm by itself would not."""
