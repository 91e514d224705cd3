"""The daemon's HTTP side: routes, streams, guards, and its life from listening to exit."""
