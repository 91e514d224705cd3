"""From settings to a running engine: the target, its drafter, and what is on this machine."""
