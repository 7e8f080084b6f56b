"""Categories of web sites, and the filter for protected destinations."""
