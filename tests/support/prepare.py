"""Install the missing programs that the tests need. `make test` runs this module."""

import os
import shutil
import subprocess
import sys

from support import opensearch, programs


def install_chromium():
    """Install it with apt-get, since conda-forge has none. That needs root, and dpkg needs the sbin directories."""
    path = os.pathsep.join([programs.get_search_path(), "/usr/sbin", "/sbin"])
    if os.getuid() == 0 and (apt_get := shutil.which("apt-get", path=path)):
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive", "PATH": path}
        for arguments in (["update"], ["install", "--no-install-recommends", "chromium"]):
            subprocess.run([apt_get, "-qq", *arguments], env=environment, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    try:
        if not os.environ.get("MOLEHILL_TEST_URL"):
            opensearch.install()
        programs.get_nginx_path()
        if not programs.has_java():
            programs.install("java", "openjdk=21")
    except RuntimeError as error:
        sys.exit(str(error))
    if not programs.find_chromium():
        install_chromium()
    if not programs.find_chromium():
        print("Chromium is missing and cannot be installed, so the browser tests will be skipped.", file=sys.stderr)
