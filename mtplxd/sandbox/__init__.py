"""Native code on a client's input, in processes that may crash or be killed at no one's cost."""
