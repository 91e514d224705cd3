"""Dialects: a reply in the wire format of each API, streamed or whole."""
