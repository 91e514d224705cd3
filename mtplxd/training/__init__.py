"""Train a draft head for a model that has none."""
