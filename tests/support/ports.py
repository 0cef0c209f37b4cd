"""Loopback ports that stay a test's own while its server is down."""

import atexit
import socket


def reserved_ports(count):
    """Until this process ends, Linux gives these to nobody who asks for any free port, such as another worker.

    Each is held by a socket that never listens: connections are refused, and a server with SO_REUSEADDR can bind it.
    """
    holders = [socket.socket() for _ in range(count)]
    for holder in holders:
        atexit.register(holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
    return [holder.getsockname()[1] for holder in holders]
