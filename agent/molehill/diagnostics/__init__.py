"""The checks of `molehill check`."""
