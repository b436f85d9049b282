"""Binds and reserves the service's port."""

import socket

from sensorserve.errors import SensorserveError

_UNREAD_TIMEOUT_MS = 60_000


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """Returns a socket that is bound but not listening.

    The kernel spreads new connections over the `shared` sockets on a port.
    """
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    # Ends a connection whose client has stopped reading, and frees what was waiting for it.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_TIMEOUT_MS)
    try:
        sock.bind((host, port))
    except OSError as error:
        sock.close()
        raise _cannot_listen(host, port, error) from error
    return sock


def reserve(host: str, port: int) -> socket.socket:
    """Returns a socket that keeps the port for `shared` sockets, so that no other service binds it.

    Binding alone keeps out no socket that has SO_REUSEADDR. Listening for a moment claims the port,
    and Linux then checks every later bind against a socket without that option.
    """
    with bind(host, port) as claim:
        try:
            claim.listen()
        except OSError as error:
            raise _cannot_listen(host, port, error) from error
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder = bind(host, claim.getsockname()[1], shared=True)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return holder


def _cannot_listen(host: str, port: int, error: OSError) -> SensorserveError:
    return SensorserveError(f"Cannot listen on {host} port {port}: {error.strerror}")


def url_of(sock: socket.socket) -> str:
    """Returns the http:// address of a bound socket."""
    host, port = sock.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
