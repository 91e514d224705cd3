"""`mtplxd chat` on a terminal: typing, waiting, and replies as they come."""
