"""Aggregate activity into windows, and compare them with each person's baseline."""
