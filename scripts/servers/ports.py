"""Loopback ports that stay free while their server is down."""

import random
import socket
from contextlib import ExitStack, suppress

# Above the ports of Ray's workers, and below those that the kernel gives to outgoing connections.
_FIRST, _END = 20000, 32768

_reservations = ExitStack()


def free_port(count: int = 1) -> int:
    """The first of `count` consecutive TCP ports, which no other caller gets while this process lives."""
    for first in random.SystemRandom().sample(range(_FIRST, _END - count + 1), 1000):
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + count):
                # The UDP port of the same number is the reservation: it leaves TCP free and ends with the process.
                held.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            _reservations.push(held.pop_all())
            return first
    raise RuntimeError(f"found no {count} free ports in a row between {_FIRST} and {_END}")
