"""The types on the wire: requests, replies, stats and events."""
