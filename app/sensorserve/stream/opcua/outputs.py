"""Writes predictions and the heartbeat, with as much status and time as each node takes."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from asyncua import ua

from sensorserve.feedback.prediction_record import Record
from sensorserve.inference.result import QUALITIES, Quality
from sensorserve.model.card import ModelCard
from sensorserve.stream.opcua.data_types import (
    HEARTBEAT_TYPES,
    INTEGERS,
    as_variant,
    heartbeat_variant,
    node_holds,
    node_types,
    variant_type,
)
from sensorserve.stream.opcua.session import Session, good_value
from sensorserve.stream.plant import OUTPUT_SUFFIXES, Plant, output_keys
from sensorserve.stream.tags.values import Tags

_CODES, _ACCESS = ua.StatusCodes, ua.AccessLevel
_STATUS = {quality: ua.StatusCode(getattr(_CODES, quality.title())) for quality in QUALITIES}
# How servers refuse a status or a timestamp. The first is the standard's.
_REFUSALS = (
    _CODES.BadWriteNotSupported,
    _CODES.BadNotSupported,
    _CODES.BadNotWritable,
    _CODES.BadUserAccessDenied,
    _CODES.BadInvalidTimestamp,
)


@dataclass(slots=True)
class _Target:
    """A node that this client may write."""

    node: ua.NodeId
    kind: ua.VariantType
    takes_status: bool | None  # None until it is tried, if the node does not declare StatusWrite.
    takes_time: bool


@dataclass(slots=True)
class _Write:
    """One value for one node."""

    address: str
    target: _Target
    record: Record
    output: str
    value: float | str | None
    quality: Quality | None  # None for a `_quality` node, whose own status is always Good.


class Outputs:
    """The nodes that one session writes."""

    def __init__(self, session: Session, plant: Plant, tags: Tags, *, write_status: bool) -> None:
        self._session, self._plant, self._tags = session, plant, tags
        self._write_status = write_status
        self._keys = {
            address: key
            for asset in plant.assets.values()
            for key, address in asset.outputs.items()
        }
        self._targets: dict[str, _Target] = {}
        self._card: ModelCard | None = None
        self.missing: dict[str, str] = {}  # Why each address cannot be written.
        self.refused: set[str] = set()  # Their nodes may have gone, or changed type or rights.

    def use(self, card: ModelCard | None) -> dict[str, str]:
        """Takes the model's columns, or else returns the nodes that cannot hold them."""
        kinds = {address: target.kind for address, target in self._targets.items()}
        if not (faults := dict(self._type_faults(card, kinds))):
            self._card = card
        return faults

    async def add(self, addresses: Sequence[str]) -> None:
        """Reads these nodes' types and rights. Each that fails is moved to the end of `missing`."""
        nodes, problems = self._session.namespaces.resolve(addresses)
        types, levels = await asyncio.gather(
            self._session.read(nodes.values(), ua.AttributeIds.DataType),
            self._session.read(nodes.values(), ua.AttributeIds.UserAccessLevel),
        )
        kinds, rights = {}, dict(zip(nodes, map(good_value, levels), strict=True))
        for address, data_type in zip(nodes, map(good_value, types), strict=True):
            if data_type is None or rights[address] is None:
                problems[address] = f"has no variable {address!r}"
            elif not rights[address] & _ACCESS.CurrentWrite.mask:
                problems[address] = f"says that this client may not write to {address!r}"
            else:
                kinds[address] = variant_type(data_type)
        problems |= self._type_faults(self._card, kinds)
        for address in addresses:
            self.missing.pop(address, None)
            self.refused.discard(address)
            self._targets.pop(address, None)
            if address not in problems and (kind := kinds[address]):
                self._targets[address] = self._target(nodes[address], kind, rights[address])
        self.missing |= problems

    def without_status(self) -> list[str]:
        """Returns the predictions' nodes that are not known to take a status."""
        return [
            address
            for address, key in self._keys.items()
            if not key.endswith("_quality") and not self._targets[address].takes_status
        ]

    async def write(self, records: Mapping[str, Record]) -> None:
        """Writes each output's node. If one is refused, its record's `reason` says so."""
        writes, failed = [], set()
        for asset, record in records.items():
            for key, address in self._plant.assets[asset].outputs.items():
                output, suffix = _split_key(key, record)
                if target := self._targets.get(address):
                    writes.append(self._prepare(address, target, record, output, suffix))
                else:
                    why = self.missing[address]
                    record.reason = f"{address[:200]} is not written: the server {why[:250]}."
                if not suffix and (target is None or writes[-1].value is None):
                    failed.add((record.asset, output))
        await self._session.verify()
        await self._try_statuses(writes)
        # A `_quality` node says good only once its value is there, and warns no later than it.
        values = [write for write in writes if write.quality]
        qualities = [write for write in writes if not write.quality]
        refused = await self._send([write for write in qualities if write.value] + values)
        failed |= {(write.record.asset, write.output) for write in refused}
        last = []
        for write in qualities:
            value = QUALITIES.index("bad") if (write.record.asset, write.output) in failed else 0
            if not write.value or value > int(write.value):
                write.value = value
                last.append(write)
        await self._send(last)
        await self._withdraw([write for write in refused if write.quality])

    async def write_heartbeat(self, address: str, count: int) -> None:
        """Writes the counter, with no status and no time."""
        if target := self._targets.get(address):
            await self._session.verify()
            value = ua.DataValue(heartbeat_variant(count, target.kind), None)
            (result,) = await self._session.write([(target.node, value)])
            if not result.is_good():
                self._report_refusal(address, result)

    def _type_faults(
        self, card: ModelCard | None, kinds: Mapping[str, ua.VariantType | None]
    ) -> Iterator[tuple[str, str]]:
        columns = output_keys(card) if card else {}
        for address, kind in kinds.items():
            allowed, wanted = HEARTBEAT_TYPES
            if key := self._keys.get(address):
                allowed, wanted = node_types(columns.get(key), has_status=self._write_status)
            if kind not in allowed:
                yield address, f"has another type for {address!r}, which must be {wanted}"

    def _target(self, node: ua.NodeId, kind: ua.VariantType, access: int) -> _Target:
        """Follows the access bits. A server that sets neither may take both, as asyncua's does."""
        if not self._write_status:
            return _Target(node, kind, takes_status=False, takes_time=False)
        status, time = (
            bool(access & b.mask) for b in (_ACCESS.StatusWrite, _ACCESS.TimestampWrite)
        )
        return (
            _Target(node, kind, status, time) if status or time else _Target(node, kind, None, True)
        )

    def _prepare(
        self, address: str, target: _Target, record: Record, output: str, suffix: str
    ) -> _Write:
        if suffix == "_quality":
            return _Write(address, target, record, output, QUALITIES.index(record.quality), None)
        bounds = record.lower if suffix == "_lower" else record.upper
        value = (bounds if suffix else record.predictions).get(output)
        if value is not None and not node_holds(target.kind, value):
            record.reason = f"{address[:200]} ({target.kind.name}) cannot hold {value!r:.200}."
            self._tags.warn_once(address, "is written as bad: its type cannot hold the value")
            value = None
        quality: Quality = "bad" if value is None else record.quality
        return _Write(address, target, record, output, value, quality)

    async def _withdraw(self, refused: Sequence[_Write]) -> None:
        """Writes bad in place of refused values, so that an older one does not stay Good."""
        for write in refused:
            write.value, write.quality = None, "bad"
        await self._try_statuses(refused)
        without_nan = await self._send(refused)
        await self._mark_bad([write.target for write in without_nan if write.target.takes_status])

    async def _mark_bad(self, targets: Sequence[_Target]) -> list[ua.StatusCode]:
        """Writes each node's own value back to it, with the status Bad."""
        results = await self._session.read(target.node for target in targets)
        held = [result.to_python() for result in results]
        scalars = [value if isinstance(value, int | float | str) else None for value in held]
        return await self._session.write(
            (target.node, ua.DataValue(as_variant(value, target.kind), _STATUS["bad"]))
            for target, value in zip(targets, scalars, strict=True)
        )

    async def _try_statuses(self, writes: Sequence[_Write]) -> None:
        """Finds out whether nodes keep a status, by marking them Bad and reading them back.

        A server may accept a status and drop it, so the trial leaves the value as it is. An integer
        is tried before its first value, and any other node before its first that is not good.
        """
        targets = [
            write.target
            for write in writes
            if write.quality and write.target.takes_status is None
            if write.quality != "good" or write.target.kind in INTEGERS
        ]
        results = await self._mark_bad(targets)
        shown = await self._session.read(target.node for target in targets)
        for target, result, value in zip(targets, results, shown, strict=True):
            if result.is_good() and _STATUS["bad"] == value.StatusCode:
                target.takes_status = True
            elif result.value in _REFUSALS or (result.is_good() and good_value(value) is not None):
                target.takes_status = False

    async def _send(self, writes: Sequence[_Write]) -> list[_Write]:
        """Returns the writes that failed. After a refusal it drops the time, then the status."""
        failed = []
        while writes:
            ready = []
            for write in writes:
                if (value := self._data_value(write)) is None:
                    failed.append(write)
                else:
                    ready.append((write, value))
            results = await self._session.write((w.target.node, value) for w, value in ready)
            writes = again = []
            for (write, value), result in zip(ready, results, strict=True):
                if result.value in _REFUSALS and value.SourceTimestamp:
                    write.target.takes_time = False
                    again.append(write)
                elif result.value in _REFUSALS and value.StatusCode:
                    write.target.takes_status = False
                    again.append(write)
                elif not result.is_good():
                    write.record.reason = f"{write.address[:300]} is not written: {result.name}."
                    self._report_refusal(write.address, result)
                    failed.append(write)
        return failed

    def _data_value(self, write: _Write) -> ua.DataValue | None:
        """Returns what to send, or None if the node could never show that a value is bad."""
        target, value, status = write.target, write.value, None
        if write.quality and target.takes_status:
            status = _STATUS[write.quality]
        elif write.quality and self._write_status and target.kind in INTEGERS:
            self._withhold(write, "is not written: it takes no status. Make it a Float or a Double")
            return None
        elif write.quality == "uncertain" and self._write_status:
            self._withhold(
                write,
                "takes no status, so an uncertain value is written as bad. To have the value, give "
                "the output a _quality node and set write_status = false",
            )
            value = None
        elif write.quality == "bad":
            value = None
        time = write.record.time if target.takes_time else None
        return ua.DataValue(as_variant(value, target.kind), status, time)

    def _withhold(self, write: _Write, problem: str) -> None:
        write.record.reason = f"{write.address[:300]} {problem}."
        self._tags.warn_once(write.address, problem)

    def _report_refusal(self, address: str, result: ua.StatusCode) -> None:
        self.refused.add(address)
        self._tags.warn_once(address, f"is not written: {result.name}")


def _split_key(key: str, record: Record) -> tuple[str, str]:
    """Returns the output and the suffix of a key of `outputs`, such as NOX or NOX_upper."""
    suffixes = () if key in record.predictions else OUTPUT_SUFFIXES
    suffix = next(filter(key.endswith, suffixes), "")
    return key.removesuffix(suffix), suffix
