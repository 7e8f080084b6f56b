"""Read events from files or a cluster, and normalize them into activity."""
