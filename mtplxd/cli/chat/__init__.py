"""`mtplxd chat`: the conversation, the line editor, and replies drawn as they come."""
