"""The machine and its operating system: hardware, signals, logs, the socket and the service."""
