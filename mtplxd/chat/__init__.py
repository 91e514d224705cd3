"""Chat processing: requests to prompt tokens, and output tokens to text, reasoning and calls."""
