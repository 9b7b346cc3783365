"""Loaded by every Python process of a test. It stops, and records, each attempt to reach past loopback."""

import os
import sys

_LOOPBACK = (None, "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1")


def _guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in _LOOPBACK:
        with open(os.path.join(os.environ["WITNESS"], "reached"), "a") as file:
            print(sys.argv[0], event, host, file=file)
        raise OSError(f"a test may not reach {host}")


sys.addaudithook(_guard)
