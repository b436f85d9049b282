"""Opens a session, and sends its requests in batches within the server's operation limits."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from asyncua import Client, ua
from asyncua.crypto import security_policies, uacrypto
from cryptography import x509

from sensorserve.stream.link import TIMEOUT_SECONDS, secret
from sensorserve.stream.opcua.namespaces import Namespaces
from sensorserve.stream.plant import OpcUa, PlantError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

NAMESPACE_ARRAY = ua.NodeId(ua.Int32(ua.ObjectIds.Server_NamespaceArray))
_STATE = ua.NodeId(ua.Int32(ua.ObjectIds.Server_ServerStatus_State))
_HALTED = ua.ServerState.Failed, ua.ServerState.Suspended, ua.ServerState.Shutdown
_LARGEST_BATCH, _REQUESTS_AT_ONCE, _SESSION_MILLISECONDS = 500, 8, 60_000
_LIMITS = {
    name: ua.NodeId(getattr(ua.ObjectIds, f"Server_ServerCapabilities_{folder}{name}"))
    for folder, name in (
        ("OperationLimits_", "MaxNodesPerRead"),
        ("OperationLimits_", "MaxNodesPerWrite"),
        ("OperationLimits_", "MaxNodesPerTranslateBrowsePathsToNodeIds"),
        ("OperationLimits_", "MaxMonitoredItemsPerCall"),
        ("", "MaxMonitoredItemsPerSubscription"),
    )
}
_LOGIN_REFUSALS = {
    getattr(ua.StatusCodes, name)
    for name in ("BadUserAccessDenied", "BadIdentityTokenRejected", "BadIdentityTokenInvalid")
}


class Session:
    """An open session. Each method takes any number of nodes."""

    def __init__(self, client: Client, namespaces: Namespaces) -> None:
        self.services, self.namespaces = client.uaclient, namespaces
        self.limits: dict[str, int] = {}  # Those that the server has, by their standard names.

    async def start(self) -> None:
        """Reads the server's limits and namespaces."""
        for name, result in zip(_LIMITS, await self.read(_LIMITS.values()), strict=True):
            if isinstance(limit := good_value(result), int) and limit > 0:
                self.limits[name] = limit
        self.namespaces.start_session(await self._read_namespaces())

    async def verify(self) -> None:
        """Raises if the server has halted, or a namespace in use has changed its index."""
        self.namespaces.follow(await self._read_namespaces())

    async def _read_namespaces(self) -> list[str]:
        array, state = map(good_value, await self.read([NAMESPACE_ARRAY, _STATE]))
        if state in _HALTED:
            raise ConnectionError(f"The server's state is {ua.ServerState(state).name}.")
        if not isinstance(array, list):
            raise ConnectionError("The server does not give its namespace array.")
        return array

    async def read(
        self, nodes: Iterable[ua.NodeId], attribute: ua.AttributeIds = ua.AttributeIds.Value
    ) -> list[ua.DataValue]:
        """Returns one attribute of each node, from its source and not from a cache."""
        return await self.in_batches(
            "MaxNodesPerRead", [*nodes], lambda part: self.services.read_attributes(part, attribute)
        )

    async def write(self, values: Iterable[tuple[ua.NodeId, ua.DataValue]]) -> list[ua.StatusCode]:
        """Writes each node's value, and returns the results."""
        return await self.in_batches(
            "MaxNodesPerWrite",
            [ua.WriteValue(node, ua.AttributeIds.Value, Value=value) for node, value in values],
            lambda part: self.services.write(ua.WriteParameters(part)),
        )

    async def in_batches(
        self,
        limit: str,
        items: Sequence[_Item],
        request: Callable[[list[_Item]], Awaitable[list[_Result]]],
    ) -> list[_Result]:
        """Returns each item's result. An undeclared limit is found by halving the batch."""

        async def send(part: list[_Item]) -> list[_Result]:
            try:
                return await request(part)
            except ua.UaStatusCodeError as error:
                if error.code != ua.StatusCodes.BadTooManyOperations or len(part) == 1:
                    raise
            self.limits[limit] = min(len(part) // 2, self.limits.get(limit, _LARGEST_BATCH))
            return await self.in_batches(limit, part, request)

        size = min(self.limits.get(limit, _LARGEST_BATCH), _LARGEST_BATCH)
        parts = (send([*items[first : first + size]]) for first in range(0, len(items), size))
        return [result for results in await asyncio.gather(*parts) for result in results]


def good_value(result: ua.DataValue) -> Any:
    """Returns the value if its status is Good, and else None."""
    is_good = result.StatusCode is None or result.StatusCode.is_good()
    return result.to_python() if is_good else None


@asynccontextmanager
async def open_session(settings: OpcUa, namespaces: Namespaces) -> AsyncIterator[Session]:
    """Connects and logs in. It raises PlantError if the server refuses the credentials."""
    # The watchdog's interval is also how long it waits for a reply.
    client = Client(settings.url, TIMEOUT_SECONDS, watchdog_intervall=TIMEOUT_SECONDS)
    client.name = client.description = "sensorserve"
    client.session_timeout = _SESSION_MILLISECONDS
    client.set_max_concurrent_requests(_REQUESTS_AT_ONCE)
    if user := secret("opcua", "USERNAME"):
        client.set_user(user)
        client.set_password(secret("opcua", "PASSWORD") or "")
    if settings.security:
        await _secure(client, settings)
    try:
        async with client:
            await (session := Session(client, namespaces)).start()
            yield session
    except ua.UaStatusCodeError as error:
        if error.code in _LOGIN_REFUSALS:
            raise PlantError(
                f"{settings.url} refuses this client. Check SENSORSERVE_OPCUA_USERNAME and "
                "SENSORSERVE_OPCUA_PASSWORD."
            ) from None
        raise


async def _secure(client: Client, settings: OpcUa) -> None:
    policy = getattr(security_policies, f"SecurityPolicy{settings.security}")
    try:
        certificate = await uacrypto.load_certificate(Path(settings.certificate or ""))
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        # A server refuses a client whose application URI is not its certificate's.
        client.application_uri, *_ = names.value.get_values_for_type(x509.UniformResourceIdentifier)
        files = settings.certificate or "", settings.key or ""
        await client.set_security(
            policy, *files, secret("opcua", "KEY_PASSWORD"), settings.server_certificate
        )
    except (ValueError, TypeError, OSError, x509.ExtensionNotFound) as error:
        raise PlantError(
            "[opcua] A certificate or the key cannot be used. Each is a .pem or .der file, and "
            f"the client's certificate has a URI among its names. {error}"
        ) from None
