"""The engine's own scheduler and controller, on a simulated machine and a made-up text."""
