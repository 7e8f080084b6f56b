"""Test support: real servers, mock servers, fault injection and synthetic data for tests and benchmarks."""
