"""Finding, checking and loading models and their heads."""
