"""File modes of Molehill's output."""


def list_exposed_paths(directory):
    """Return the paths below `directory` that grant any access to the group or to others."""
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.stat().st_mode & 0o077)
