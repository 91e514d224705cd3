"""mtplx-tui: a dashboard of the daemon's stats and events."""
