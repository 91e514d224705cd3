"""Each API's words for a reply: its events, its whole form and its usage."""
