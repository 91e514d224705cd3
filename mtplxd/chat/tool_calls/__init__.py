"""The tool call format of each model family: its parser, and its grammar."""
