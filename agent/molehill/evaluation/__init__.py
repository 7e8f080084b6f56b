"""Backtests, comparisons of detectors, and drills."""
