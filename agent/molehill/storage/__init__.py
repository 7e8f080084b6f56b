"""The data directory and its stores."""
