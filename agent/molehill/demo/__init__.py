"""An invented company, for the demo and for tests."""
