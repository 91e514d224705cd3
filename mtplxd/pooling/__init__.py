"""Pooling models, which turn a whole text into a vector or a score: embedders and rerankers."""
