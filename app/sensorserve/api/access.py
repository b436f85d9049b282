"""Who may call what: the API key, and the guard on routes that change something."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from fastapi import Request

from sensorserve.api.errors import ForbiddenError, UnauthorisedError
from sensorserve.api.routes.pages import FILES
from sensorserve.api.state import service_of

OPEN = frozenset({"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", *FILES})
_PROXIED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


class KeyCheck:
    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()  # Digests hide even its length.

    def require(self, path: str, headers: dict[bytes, bytes]) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offers = headers.get(b"x-api-key"), token.strip() if scheme.lower() == b"bearer" else None
        if path not in OPEN and not any(map(self._is_key, filter(None, offers))):
            raise UnauthorisedError(
                "The API key is absent or wrong. Send it as 'Authorization: Bearer KEY' or "
                "'X-API-Key: KEY'."
            )

    def _is_key(self, offer: bytes) -> bool:
        return hmac.compare_digest(hashlib.sha256(offer).digest(), self._digest)


async def guard(request: Request) -> None:
    """A dependency of every route that changes something."""
    settings, headers = service_of(request).settings, request.headers
    if settings.api_key:
        return  # The gate has checked it, and another site's page cannot know it.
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
