"""The HTTP server. `routes/generation.py` has the path of a request to the engine."""
