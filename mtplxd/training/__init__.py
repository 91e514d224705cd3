"""Trains a draft head for a model that has none: gather text, then distil the target."""
