"""The hourly cycle, and the long-running service around it."""
