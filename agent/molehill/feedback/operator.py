"""Identify the operator, the account that runs a command, from kernel state and never from the environment."""

import os
import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc")
ROOT_UID, UNSET_UID = 0, 2**32 - 1
CLAIM_VARIABLES = ("SUDO_USER", "DOAS_USER", "LOGNAME", "USER")


def get_operator() -> str:
    """Return the account for the audit trail: the one that logged in, even after `sudo` or `su`."""
    return get_account_name(next((uid for uid in list_uids() if uid != ROOT_UID), ROOT_UID))


def list_operator_accounts() -> set[str]:
    """Return every account that may be the caller's.

    Any caller can set CLAIM_VARIABLES, so use the result only to restrict the caller.
    """
    return {*map(get_account_name, list_uids()), *filter(None, map(os.environ.get, CLAIM_VARIABLES))}


def list_uids() -> list[int]:
    """Return the login UID, the real UIDs of the ancestor processes from the oldest down, and this process's UID."""
    uids = [*reversed(list(read_ancestor_uids())), os.getuid()]
    with suppress(OSError, ValueError):  # no procfs, or a kernel without audit support
        uids.insert(0, int((PROC / "self/loginuid").read_text()))
    return [uid for uid in uids if uid != UNSET_UID]


def read_ancestor_uids() -> Iterator[int]:
    """Yield real UIDs from the parent upwards, as far as procfs exposes them. Containers have no login UID."""
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            status = dict(re.findall(rb"(?m)^(PPid|Uid):\s+(\d+)", (PROC / f"{pid}/status").read_bytes()))
            yield int(status[b"Uid"])
            pid = int(status[b"PPid"])


def get_account_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # a container's user may have no passwd entry
        return f"uid {uid}"
