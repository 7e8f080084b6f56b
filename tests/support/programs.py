"""Programs that tests need, installed from conda-forge into a cache, and run on loopback."""

import asyncio
import fcntl
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

# Not in the home directory: OpenSearch refuses to run as root, and no other user can access root's home.
CACHE_DIRECTORY = Path(
    os.environ.get("MOLEHILL_TEST_CACHE") or Path(tempfile.gettempdir(), f"molehill-test-{os.getuid()}")
)
JAVA_HOME = CACHE_DIRECTORY / "java/lib/jvm"


def install(name, *packages):
    """Return the prefix of the conda environment `name` with `packages`, creating it on first use."""
    CACHE_DIRECTORY.mkdir(mode=0o755, parents=True, exist_ok=True)
    if CACHE_DIRECTORY.stat().st_uid != os.getuid():
        raise RuntimeError(f"{CACHE_DIRECTORY} belongs to another user; set MOLEHILL_TEST_CACHE to one you own")
    prefix = CACHE_DIRECTORY / name
    with (CACHE_DIRECTORY / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            print(f"Installing {' '.join(packages)} into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(create_environment(prefix, packages))
            (prefix / "installed").touch()
    return prefix


async def create_environment(prefix, packages):
    import rattler

    # rattler's default cache is in the home directory, and files are hard-linked from it with their modes.
    downloads, umask = CACHE_DIRECTORY / "downloads", os.umask(0o022)
    try:
        gateway, platform = rattler.Gateway(downloads / "repodata"), rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], packages, gateway, virtual_packages=platform)
        await rattler.install(records, prefix, downloads / "packages", show_progress=False)
    except Exception as error:  # rattler's exceptions share no other base class
        raise RuntimeError(f"Cannot install {' '.join(packages)} from conda-forge: {error}") from error
    finally:
        os.umask(umask)


def get_search_path():
    """Return PATH followed by the system's directories: OpenSearch's and Spark's scripts need bash and coreutils."""
    return os.pathsep.join(dict.fromkeys([*os.get_exec_path(), *os.defpath.split(os.pathsep)]))


def find_chromium():
    paths = (shutil.which(name, path=get_search_path()) for name in ("chromium", "chromium-browser", "google-chrome"))
    return next(filter(None, paths), None)


def configure_programs():
    """Set PATH, and JAVA_HOME unless the machine has a Java, for Spark and other subprocesses."""
    if not has_java() and JAVA_HOME.exists():
        os.environ["JAVA_HOME"] = str(JAVA_HOME)
    os.environ["PATH"] = get_search_path()


def get_nginx_path():
    return shutil.which("nginx") or install("nginx", "nginx") / "bin/nginx"


def has_java():
    return bool(os.environ.get("JAVA_HOME") or shutil.which("java"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
