"""A local language model daemon that writes faster, with exact multi-token prediction."""

__version__ = "0.1.0"
