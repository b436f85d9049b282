"""Reads node ids, and follows each namespace by its URI when the server renumbers them."""

import copy
import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import msgspec
from asyncua import ua

from sensorserve.stream.plant import Plant, PlantError, addresses, check_addresses
from sensorserve.stream.spool.file import Spool

log = logging.getLogger(__name__)

_TABLES = "inputs", "tags", "measured", "outputs"
_SECTIONS = *_TABLES, "alive", "heartbeat"
_BY_URI = re.compile(r"\s*nsu=([^;]+);\s*([isgb]=.*)", re.DOTALL)
_SPOOL_KIND = "namespace"


class _Address(NamedTuple):
    """A node id as the file gives it."""

    namespace: int | str  # An index, or a URI with any semicolon written as %3B.
    node: ua.NodeId  # In namespace 0.

    def __str__(self) -> str:
        prefix = "nsu" if isinstance(self.namespace, str) else "ns"
        return f"{prefix}={self.namespace};" * bool(self.namespace) + str(self.node.to_string())


class _Pin(NamedTuple):
    """What an index in the file stands for."""

    uri: str
    uses: str  # A digest of the server's URL and of the file's ids with this index.


def normalise_node_ids(plant: Plant) -> None:
    """Rewrites each node id in its standard form, in place, so that "ns=0;i=5" equals "i=5"."""
    standard = {}
    for text, place in addresses(plant, *_SECTIONS):
        try:
            standard[text] = str(_parse(text))
        except (ua.UaError, ValueError):
            raise PlantError(
                f'{place} is {text!r}, not a node id such as "nsu=urn:plant:line1;s=Unit1.AT" or '
                '"ns=2;s=Unit1.AT".'
            ) from None
    _rewrite(plant, standard.__getitem__)


class Namespaces:
    """Gives each address of the file its node id in the current session.

    An index in the file is pinned to the URI that it had in the first session.
    """

    def __init__(self, plant: Plant, url: str, spool: Spool) -> None:
        self._plant, self._spool = plant, spool
        self._addresses: dict[str, _Address] = {}
        uses: defaultdict[int | str, list[str]] = defaultdict(list)
        for text, place in addresses(plant, *_SECTIONS):
            address = self._addresses[text] = _parse(text)
            uses[address.namespace].append(f"{url} {place} {text}")
        self._uris = {key for key in uses if isinstance(key, str)}
        self._uses = {
            index: hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()
            for index, lines in uses.items()
            if isinstance(index, int) and index
        }
        self._pins: dict[int, _Pin] = {}
        self._indexes: dict[int | str, int] = {}  # The server's, by the file's index or URI.
        self._array: Sequence[str] = ()

    def start_session(self, array: Sequence[str]) -> None:
        """Takes a new session's namespace array. It raises PlantError if an id is ambiguous."""
        stored, self._pins = self._spool.recall(_SPOOL_KIND), {}
        for index, uses in self._uses.items():
            now = array[index] if index < len(array) else None
            state = stored.get(str(index))
            pin = msgspec.json.decode(state, type=_Pin) if state else None
            if pin and pin.uri != now:
                change = f"ns={index} was {pin.uri!r}, and is now {repr(now) if now else 'unused'}."
                if pin.uses != uses:
                    raise PlantError(
                        f"{change} The file has changed too, so it could mean either. Write "
                        f'"nsu=URI;" in place of each "ns={index};".'
                    )
                log.warning('%s Its ids keep the old URI. To change that, use "nsu=URI;".', change)
            if uri := pin.uri if pin else now:
                self._pins[index] = _Pin(uri, uses)
        self._indexes, self._array = {}, ()
        self.follow(array)

    def save_pins(self) -> None:
        """Stores the pins. Call it once the file's nodes have been found under them."""
        pins = {str(index): msgspec.json.encode(pin) for index, pin in self._pins.items()}
        self._spool.remember(_SPOOL_KIND, pins)

    def explain_pins(self) -> None:
        """Logs what each index stands for in a check, which has an empty spool."""
        for index, (uri, _) in self._pins.items():
            log.warning(
                "ns=%d is %r now, and this check goes by that. A stream that has run before keeps "
                'the URI that it first saw, and logs it if it differs. Prefer "nsu=URI;".',
                index,
                uri,
            )

    def follow(self, array: Sequence[str]) -> None:
        """Takes the session's latest array. It may grow; if an index in use moves, this raises."""
        if array == self._array:
            return
        server = {uri: index for index, uri in reversed([*enumerate(array)])}
        uris: dict[int | str, str] = {index: pin.uri for index, pin in self._pins.items()}
        uris |= {uri: uri if uri in server else unquote(uri) for uri in self._uris}
        indexes = {0: 0} | {key: server[uri] for key, uri in uris.items() if uri in server}
        if not self._indexes.items() <= indexes.items():
            raise ConnectionError("The server has renumbered its namespaces.")
        if len({*indexes.values()}) < len(indexes):
            self._check_spellings(indexes)
        self._indexes, self._array = indexes, array

    def node_id(self, address: str) -> ua.NodeId | None:
        """Returns the address's node id, or None if the server lacks its namespace."""
        namespace, node = self._addresses[address]
        index = self._indexes.get(namespace)
        return None if index is None else ua.NodeId(node.Identifier, ua.Int16(index))

    def resolve(self, addresses: Iterable[str]) -> tuple[dict[str, ua.NodeId], dict[str, str]]:
        """Returns the node of each address that has one, and why each of the others has none."""
        nodes, problems = {}, {}
        for address in addresses:
            if (node := self.node_id(address)) is None:
                problems[address] = self.why_absent(address)
            else:
                nodes[address] = node
        return nodes, problems

    def why_absent(self, address: str) -> str:
        """Says which namespace the server lacks, and which it has."""
        namespace = self._addresses[address].namespace
        pin = self._pins.get(namespace) if isinstance(namespace, int) else None
        return (
            f"has no namespace {pin.uri if pin else namespace!r} for {address!r}. "
            f"It has {', '.join(map(repr, self._array[1:])):.1000}"
        )

    def _check_spellings(self, indexes: dict[int | str, int]) -> None:
        """Refuses a node with two uses, of which one has its index and the other its URI."""

        def on_server(text: str) -> str:
            namespace, node = self._addresses[text]
            return str(_Address(indexes[namespace], node)) if namespace in indexes else f"?{text}"

        _rewrite(plant := copy.deepcopy(self._plant), on_server)
        check_addresses(plant)


def _parse(text: str) -> _Address:
    by_uri = _BY_URI.fullmatch(text)
    node = ua.NodeId.from_string(by_uri[2] if by_uri else text)
    is_too_large = isinstance(node.Identifier, int) and not 0 <= node.Identifier < 2**32
    if isinstance(node, ua.ExpandedNodeId) or is_too_large or not 0 <= node.NamespaceIndex < 2**16:
        raise ValueError(text)
    if by_uri and node.NamespaceIndex:
        raise ValueError(text)
    return _Address(by_uri[1] if by_uri else node.NamespaceIndex, ua.NodeId(node.Identifier))


def _rewrite(plant: Plant, change: Callable[[str], str]) -> None:
    plant.heartbeat = plant.heartbeat and change(plant.heartbeat)
    for asset in plant.assets.values():
        asset.alive = asset.alive and change(asset.alive)
        for table in _TABLES:
            setattr(
                asset, table, {key: change(text) for key, text in getattr(asset, table).items()}
            )
