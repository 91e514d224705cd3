"""Prompts: a conversation through a chat template, and fill-in-the-middle."""
