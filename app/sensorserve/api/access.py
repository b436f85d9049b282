"""Who may call what: the API key, and the guard on routes that change something."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from sensorserve.api.context import route_path, service_of
from sensorserve.api.errors import error_reply
from sensorserve.api.routes.pages import FILES
from sensorserve.codecs.codec import Headers
from sensorserve.errors import ForbiddenError, UnauthorisedError

OPEN = frozenset({"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", *FILES})
_PROXIED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
_NO_KEY = (
    "The API key is absent or wrong. Send it as 'Authorization: Bearer KEY' or 'X-API-Key: KEY'."
)


class KeyCheck:
    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()  # Digests hide even its length.

    def accepts(self, headers: Headers) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offers = headers.get(b"x-api-key"), token.strip() if scheme.lower() == b"bearer" else None
        return any(map(self._is_key, filter(None, offers)))

    def _is_key(self, offer: bytes) -> bool:
        return hmac.compare_digest(hashlib.sha256(offer).digest(), self._digest)


class KeyMiddleware:
    """Answers 401 to a request without the key, unless its route is open."""

    def __init__(self, app: ASGIApp, key: KeyCheck) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            path = route_path(scope) or "/"
            if path not in OPEN and not self._key.accepts(dict(scope["headers"])):
                app = error_reply(path, UnauthorisedError(_NO_KEY)).as_response()
        await app(scope, receive, send)


async def require_write_access(request: Request) -> None:
    """Refuses a client that may not change anything. Every route that does depends on it."""
    settings, headers = service_of(request).settings, request.headers
    if settings.api_key:
        return  # KeyMiddleware has checked it, and another site's page cannot know it.
    if _from_another_site(request):
        raise ForbiddenError(
            "A page may do this only from the service's own address, as localhost or an IP "
            "address. To use a host name, set SENSORSERVE_API_KEY."
        )
    client = _address(request.client.host if request.client else "")
    direct = client is not None and client.is_loopback and not any(h in headers for h in _PROXIED)
    if not direct and not settings.allow_writes:
        raise ForbiddenError(
            "Only a direct loopback client may do this. To allow others, set SENSORSERVE_API_KEY, "
            "or SENSORSERVE_ALLOW_WRITES on a trusted network."
        )


def _from_another_site(request: Request) -> bool:
    if request.headers.get("sec-fetch-site") not in (None, "same-origin", "none"):
        return True
    if (origin := request.headers.get("origin")) is None:
        return False  # Browsers send it with every method but GET and HEAD.
    try:
        page = urlsplit(origin)
    except ValueError:
        return True
    # A site can point its own name at this machine, so a matching name proves nothing.
    fixed = page.hostname == "localhost" or _address(page.hostname or "") is not None
    return not fixed or page.netloc != request.headers.get("host")


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
