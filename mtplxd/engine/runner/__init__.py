"""The runner: the engine's half that owns the arrays."""
