"""Who may call what: the API key, and the guard on routes that change something."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from sensorserve.api.context import route_path, service_of
from sensorserve.api.errors import error_response
from sensorserve.api.pages import STATIC_FILES
from sensorserve.codecs.codec import Headers
from sensorserve.errors import ForbiddenError, UnauthorisedError

_PROBES = "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"
PUBLIC_PATHS = frozenset({*_PROBES, *STATIC_FILES})
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
_NO_KEY = "The API key is absent or wrong. Send 'Authorization: Bearer KEY' or 'X-API-Key: KEY'."


class KeyCheck:
    """Compares a request's API key with the configured one, in constant time."""

    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()  # A digest hides the key's length.

    def accepts(self, headers: Headers) -> bool:
        """Returns whether the key is in `X-API-Key`, or in `Authorization` as a bearer token."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        tokens = headers.get(b"x-api-key"), token.strip() if scheme.lower() == b"bearer" else None
        return any(map(self._is_key, filter(None, tokens)))

    def _is_key(self, token: bytes) -> bool:
        return hmac.compare_digest(hashlib.sha256(token).digest(), self._digest)


class KeyMiddleware:
    """Responds with 401 to a request without the key, unless its path is public."""

    def __init__(self, app: ASGIApp, key: KeyCheck) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Passes the request on, or refuses it."""
        app = self._app
        if scope["type"] == "http":
            is_public = (route_path(scope) or "/") in PUBLIC_PATHS
            if not is_public and not self._key.accepts(dict(scope["headers"])):
                app = error_response(scope, UnauthorisedError(_NO_KEY))
        await app(scope, receive, send)


async def require_write_access(request: Request) -> None:
    """Refuses a client that may not write. Every route that changes something depends on it."""
    settings, headers = service_of(request).settings, request.headers
    if settings.api_key:
        return  # KeyMiddleware has checked it, and another site's page cannot know it.
    if _is_cross_site(request):
        raise ForbiddenError(
            "Without an API key, a browser may write only from the service's own page, opened as "
            "localhost or an IP address. To use a host name, set SENSORSERVE_API_KEY."
        )
    client = _parse_ip(request.client.host if request.client else "")
    proxied = any(name in headers for name in _PROXY_HEADERS)
    if (client is None or not client.is_loopback or proxied) and not settings.allow_writes:
        raise ForbiddenError(
            "Without an API key, only a loopback client with no proxy may write. Set "
            "SENSORSERVE_API_KEY, or SENSORSERVE_ALLOW_WRITES on a trusted network."
        )


def _is_cross_site(request: Request) -> bool:
    if request.headers.get("sec-fetch-site") not in (None, "same-origin", "none"):
        return True
    if (origin := request.headers.get("origin")) is None:
        return False  # Browsers send it with every method but GET and HEAD.
    try:
        url = urlsplit(origin)
    except ValueError:
        return True
    # DNS rebinding can point any host name at this machine, so a matching name proves nothing.
    is_fixed = url.hostname == "localhost" or _parse_ip(url.hostname or "") is not None
    return not is_fixed or url.netloc != request.headers.get("host")


def _parse_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
