"""Choose the network interface on which gloo listens when the ranks span several nodes."""

import fcntl
import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress

import torch.distributed as dist

_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Gloo listens on what the host name resolves to, which on many machines is loopback.

    Such a node takes the interface that leads to the rendezvous instead. Call on every rank.
    """
    rendezvous = _outside_address(os.environ["MASTER_ADDR"])
    store.set(f"rendezvous/{rank}", rendezvous)
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux":
        return
    if _outside_address(socket.gethostname()):
        return
    # On its own node the rendezvous resolves to loopback too, so ask how the others reach it.
    as_others_see_it = (store.get(f"rendezvous/{other}").decode() for other in range(size))
    rendezvous = rendezvous or next(filter(None, as_others_see_it), "")
    if rendezvous and (interface := interface_towards(rendezvous)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _outside_address(host: str) -> str:
    """The host's IPv4 address, or an empty string if it has none that another node could use."""
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def interface_towards(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, int(os.environ["MASTER_PORT"])))  # finds the route, sends nothing
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # an interface without an address
                if (
                    fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24]
                    == own
                ):
                    return name
    return None
