"""The drafters: each guesses the target's next tokens, for the target to verify."""
