"""The reader of a cluster's events."""
