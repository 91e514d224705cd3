"""The layers that mix positions, on packed rows."""
