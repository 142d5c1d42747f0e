"""Finding the address and the interface through which this host reaches another."""

import socket
from contextlib import suppress

import psutil

from trainer.errors import RunError


def route_to(host: str) -> tuple[str, str]:
    """This host's address and interface on the route to ``host``. It sends no packet."""
    with suppress(socket.gaierror):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                address = probe.getsockname()[0]
                for interface, entries in psutil.net_if_addrs().items():
                    if any(entry.address.partition("%")[0] == address for entry in entries):
                        return address, interface
    raise RunError(f"This node has no route to {host}.")
