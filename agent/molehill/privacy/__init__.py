"""Retention, erasure, legal holds and reidentification."""
