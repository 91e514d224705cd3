"""The boxes of the dashboard. Each draws a View, and keeps nothing of its own."""
