"""Measuring on this machine: `tune`, `bench`, the self-test, and the harness that they share."""
