"""Output parsing: the tokens of a reply to text, reasoning, tool calls and log probabilities."""
