"""Drills: inject synthetic insiders into a copy of history, and count those detected."""
