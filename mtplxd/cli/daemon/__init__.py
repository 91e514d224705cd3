"""The commands that start, stop, examine and set up the daemon."""
