"""The service's port."""

import socket

from sensorserve.errors import SensorserveError

_UNREAD_MILLISECONDS = 60_000


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """Bound, but not listening. The kernel spreads connections over `shared` sockets."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    # Ends a connection whose client has stopped reading, and frees what was waiting for it.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise SensorserveError(f"Cannot listen on {host} port {port}: {error.strerror}") from error
    return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
