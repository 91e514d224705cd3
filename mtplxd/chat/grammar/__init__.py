"""Structured output: JSON Schemas to token masks, by llguidance in sandbox processes.

The sandboxes start from this package, so neither this file nor `chat/__init__.py` imports anything.
"""
