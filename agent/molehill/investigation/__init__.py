"""The case reports and exports of `molehill explain`."""
