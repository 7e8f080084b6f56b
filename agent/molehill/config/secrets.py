"""Read secrets from the files that the config names."""

from pathlib import Path

from molehill.errors import InputError


def read_secret_file(key: str, path: Path) -> bytes:
    """Return the content of `path`, the value of the config option `key`.

    The error does not quote `path`, in case the secret itself was put there.
    """
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"{key} cannot be read: {error.strerror}") from None
