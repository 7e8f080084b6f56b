"""Keep tests and benchmarks away from the configuration, data and proxies of whoever runs them."""

import os
from urllib.request import getproxies_environment

LOOPBACK_HOSTS = "127.0.0.1,localhost,::1"


def isolate_environment():
    """Remove every MOLEHILL_* variable but MOLEHILL_TEST_* from `os.environ`, and exempt loopback from proxies.

    Proxies stay set for other hosts, since programs and models are downloaded through them.
    """
    for name in list(os.environ):
        if name.upper().startswith("MOLEHILL_") and not name.startswith("MOLEHILL_TEST_"):
            del os.environ[name]
    proxies = getproxies_environment()
    exempt_hosts = proxies.pop("no", None)
    if proxies and exempt_hosts != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [exempt_hosts, LOOPBACK_HOSTS]))
