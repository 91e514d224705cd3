"""Each family's way of writing a tool call: how to read one, and how to force one."""
