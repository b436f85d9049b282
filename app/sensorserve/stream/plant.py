"""Reads PLANT.toml, and checks it by itself and against the model."""

import difflib
import hashlib
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from sensorserve.common.conditions import Condition, ConditionError
from sensorserve.common.durations import format_duration, parse_duration
from sensorserve.common.runs import same_period
from sensorserve.common.units import same_unit
from sensorserve.common.zones import find_zone
from sensorserve.errors import SensorserveError
from sensorserve.feedback.observation import MAX_NAME
from sensorserve.model.card import Column, ModelCard
from sensorserve.stream.json_paths import JsonPaths
from sensorserve.tables.select.where import rows_meeting
from sensorserve.tables.table import number_table

_MAX_BYTES, _MAX_ASSETS, _MAX_ADDRESS = 16 * 2**20, 10_000, 1024
SHORTEST_EVERY = 0.1
OUTPUT_SUFFIXES = "_lower", "_upper", "_quality"  # Over OPC UA, each may have a node of its own.

_Address = Annotated[str, Meta(min_length=1, max_length=_MAX_ADDRESS)]
_Addresses = dict[str, _Address]
_Section = TypeVar("_Section", bound=Struct)


class PlantError(SensorserveError):
    """PLANT.toml has a mistake."""


class Mqtt(Struct, forbid_unknown_fields=True):
    """The [mqtt] table: the broker, the session's name, and the files for TLS."""

    url: str
    client_id: Annotated[str, Meta(pattern=r"^[!-~]{1,100}$")] | None = None
    ca: str | None = None
    certificate: str | None = None
    key: str | None = None


class JsonTag(Struct, forbid_unknown_fields=True):
    """A tag inside a topic's JSON messages, with the JMESPath of each of its parts."""

    topic: _Address
    value: _Address
    time: _Address | None = None
    quality: _Address | None = None


class OpcUa(Struct, forbid_unknown_fields=True):
    """The [opcua] table: the server, and how to secure the connection."""

    url: str
    security: Literal["Basic256Sha256", "Aes128Sha256RsaOaep", "Aes256Sha256RsaPss"] | None = None
    certificate: str | None = None
    key: str | None = None
    server_certificate: str | None = None
    write_status: bool = True


class Asset(Struct, forbid_unknown_fields=True):
    """An [assets.NAME] table: the topic or node of each of the asset's tags."""

    inputs: _Addresses
    outputs: _Addresses = {}
    measured: _Addresses = {}
    tags: _Addresses = {}  # Further tags, for `running_when`.
    steady: list[str] = []  # The inputs and tags that are only sent when they change.
    running_when: str | None = None
    alive: _Address | None = None  # A tag that shows whether the asset's source is alive.

    @property
    def readings(self) -> _Addresses:
        """The addresses of the inputs and of the further tags, by name."""
        return self.inputs | self.tags


class Plant(Struct, forbid_unknown_fields=True, kw_only=True):
    """The whole file. docs/streaming.md describes the keys."""

    url: str
    model: str
    every: float | None = None  # These three are in seconds.
    period: float | None = None
    stale_after: float | None = None
    check_sensors: bool | None = None
    record: bool = True
    time_zone: str | None = None  # Of times that have none.
    spool: str = ""  # `read_plant` makes it a full path.
    heartbeat: _Address | None = None
    mqtt: Mqtt | None = None
    opcua: OpcUa | None = None
    assets: dict[str, Asset]

    def period_for(self, card: ModelCard | None) -> float | None:
        """Returns the seconds between a history's rows. Only the sensor checks' may be changed."""
        own = card.period if card else None
        return own or self.period if card and card.window > 1 else self.period or own

    json_tags: dict[str, JsonTag] = {}  # By address. It is no key: `read_plant` fills it in.


def read_plant(path: Path) -> Plant:
    """Reads the file, with every check that needs neither the service nor the plant."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise PlantError(f"{path} is over the limit of {_MAX_BYTES >> 20} MiB.")
        document = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise PlantError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PlantError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PlantError(f"{path} is not valid TOML: {error}") from None
    for key in document.keys() & {"every", "period", "stale_after"}:
        document[key] = _seconds(key, document[key])
    for key, struct in ("mqtt", Mqtt), ("opcua", OpcUa):
        if key in document:
            _resolve_paths(document[key], key, path.parent)
            document[key] = _convert(document[key], struct, f"[{key}]")
    json_tags: dict[str, JsonTag] = {}
    if isinstance(assets := document.get("assets"), dict):
        for name, table in assets.items():
            _name_json_tags(table, f"[assets.{name}]", json_tags, has_mqtt="mqtt" in document)
        document["assets"] = {k: _convert(v, Asset, f"[assets.{k}]") for k, v in assets.items()}
    plant = _convert(document, Plant, str(path))
    plant.json_tags = json_tags
    plant.spool = str((path.parent / (plant.spool or path.with_suffix(".spool").name)).resolve())
    try:
        if plant.time_zone is not None:
            find_zone(plant.time_zone)
    except ValueError as error:
        raise PlantError(f"`time_zone`: {error}.") from None
    if (plant.mqtt is None) == (plant.opcua is None):
        raise PlantError(f"{path} needs either an [mqtt] or an [opcua] table.")
    if not 1 <= len(plant.assets) <= _MAX_ASSETS:
        raise PlantError(f"{path} needs 1 to {_MAX_ASSETS:,} tables such as [assets.unit-1].")
    for name, asset in plant.assets.items():
        _check_asset(name, asset, plant)
    return plant


def addresses(plant: Plant, *sections: str) -> Iterator[tuple[str, str]]:
    """Yields each topic or node of these sections, with its place in the file."""
    if "heartbeat" in sections and plant.heartbeat:
        yield plant.heartbeat, "`heartbeat`"
    for name, asset in plant.assets.items():
        for section in sections:
            if section == "alive" and asset.alive:
                yield asset.alive, f"[assets.{name}] alive"
            elif section not in ("alive", "heartbeat"):
                for key, address in getattr(asset, section).items():
                    yield address, f"[assets.{name}] {section}.{key}"


def check_addresses(plant: Plant) -> None:
    """Refuses an address with two uses, such as an output on a sensor. Normalise them first."""
    places = dict(addresses(plant, "inputs", "tags", "alive"))
    for section in ("measured", "outputs", "heartbeat"):
        for address, place in addresses(plant, section):
            if address in places:
                raise PlantError(f"{place} is {address!r}, and so is {places[address]}.")
            places[address] = place
    for name, asset in plant.assets.items():
        seen: dict[str, str] = {}
        for key, address in asset.inputs.items():
            if (first := seen.setdefault(address, key)) != key:
                raise PlantError(f"[assets.{name}] has {address!r} for both {first} and {key}.")


def output_keys(card: ModelCard) -> dict[str, tuple[Column, str]]:
    """Returns each key that `outputs` may have over OPC UA, with its column and its suffix."""
    return {
        column.name + suffix: (column, suffix)
        for suffix in (*OUTPUT_SUFFIXES, "")
        for column in card.outputs
        if suffix in ("", "_quality") or not column.is_discrete
    }


def check_model(plant: Plant, card: ModelCard) -> None:
    """Checks the file's names and periods against the model's."""
    inputs, outputs = ([column.name for column in side] for side in (card.inputs, card.outputs))
    writable = [*output_keys(card)] if plant.opcua else outputs
    for name, asset in plant.assets.items():
        place = f"[assets.{name}]"
        for section, known in ("inputs", inputs), ("outputs", writable), ("measured", outputs):
            _require_known(getattr(asset, section), known, f"{place} {section}", plant.model)
        if lacking := [key for key in inputs if key not in asset.inputs]:
            raise PlantError(f"{place} inputs lacks {lacking[0]!r}, which {plant.model} needs.")
    period = plant.period_for(card)
    if plant.every is None and period is None:
        raise PlantError(f'{plant.model} has no period, so give `every`, such as "10s".')
    for key in ("period", "every") if card.network_window > 1 else ("period",):
        if period and (given := getattr(plant, key)) and not same_period(given, period):
            raise PlantError(
                f"`{key}` is {format_duration(given)}, but {plant.model} needs a row every "
                f"{format_duration(period)}. Leave it out."
            )
    if period and period < SHORTEST_EVERY and (card.window > 1 or plant.every is None):
        raise PlantError(
            f"{plant.model} has a row every {period:g}s; a stream's limit is {SHORTEST_EVERY}s."
        )


def check_units(old: ModelCard, new: ModelCard) -> None:
    """Refuses a new version in other units. Tags carry none, so the change would go unseen."""
    units = {column.name: column.unit for column in old.inputs + old.outputs}
    for column in new.inputs + new.outputs:
        if not same_unit(units.get(column.name), column.unit):
            raise PlantError(f"It has {column.name} in {column.unit}, not {units[column.name]}.")


def _name_json_tags(asset: Any, place: str, tags: dict[str, JsonTag], *, has_mqtt: bool) -> None:
    """Replaces each { topic, value } of an asset's table by an address, and adds it to `tags`."""
    if not isinstance(asset, dict):
        return
    slots = [(asset, "alive", f"{place} alive")] + [
        (table, key, f"{place} {section}.{key}")
        for section in ("inputs", "tags", "measured")
        if isinstance(table := asset.get(section), dict)
        for key in table
    ]
    for table, key, where in slots:
        if isinstance(table.get(key), dict):
            if not has_mqtt:
                raise PlantError(f"{where} is a table, but only [mqtt] has topics and paths.")
            tag = _convert(table[key], JsonTag, where)
            try:
                JsonPaths(tag.value, tag.time, tag.quality)
            except ValueError as error:
                raise PlantError(f"{where}: {error}") from None
            address = f"{tag.topic} # {tag.value}"  # No topic has a #.
            if tags.get(address, tag) != tag or len(address) > _MAX_ADDRESS:
                digest = hashlib.sha256(repr(tag).encode()).hexdigest()[:12]
                address = f"{address[: _MAX_ADDRESS - 15]} # {digest}"
            table[key], tags[address] = address, tag


def _check_asset(name: str, asset: Asset, plant: Plant) -> None:
    place = f"[assets.{name[:MAX_NAME]}]"
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        raise PlantError(f"{place}: an asset's name has 1 to {MAX_NAME} printable characters.")
    if not asset.inputs:
        raise PlantError(f"{place} has no inputs.")
    if both := asset.inputs.keys() & asset.tags.keys():
        raise PlantError(f"{place} has {min(both)!r} in both inputs and tags.")
    if asset.measured and not plant.record:
        raise PlantError(f"{place} has `measured`, which needs `record = true` for its readings.")
    _require_known(asset.steady, asset.readings, f"{place} steady", "the asset")
    if asset.running_when is not None:
        try:
            condition = Condition(asset.running_when)
            _require_known(condition.columns, asset.readings, f"{place} running_when", "the asset")
            rows_meeting(condition, number_table({name: [0.0] for name in condition.columns}))
        except ConditionError as error:
            raise PlantError(f"{place} running_when: {error}") from None


def _require_known(names: Collection[str], known: Collection[str], place: str, owner: str) -> None:
    if unknown := [name for name in names if name not in known]:
        folded = {name.casefold(): name for name in known}
        nearest = folded[difflib.get_close_matches(unknown[0].casefold(), folded, 1, 0)[0]]
        raise PlantError(
            f"{place} has {unknown[0][:80]!r}, which {owner} lacks. The nearest is {nearest!r}."
        )


def _convert(table: Any, struct: type[_Section], place: str) -> _Section:
    """Converts a TOML table to its struct. For an unknown key, the error names the nearest."""
    if isinstance(table, dict):
        if secrets := table.keys() & {"username", "password", "api_key"}:
            raise PlantError(f"{place} has `{min(secrets)}`. Secrets come from the environment.")
        if struct is not Plant and (stray := table.keys() & {*Plant.__struct_fields__} - {"url"}):
            raise PlantError(f"{place} has `{min(stray)}`, which belongs above the first table.")
        keys = [key for key in struct.__struct_fields__ if key != "json_tags"]
        _require_known(table, keys, place, "this release")
    try:
        return msgspec.convert(table, struct)
    except msgspec.ValidationError as error:
        raise PlantError(f"{place}: {str(error).replace('$.', '')}.") from None


def _resolve_paths(table: Any, section: str, folder: Path) -> None:
    """Resolves the paths of certificates and keys against the file's folder, in place."""
    for key in ("ca", "certificate", "key", "server_certificate"):
        if isinstance(table, dict) and isinstance(table.get(key), str):
            if not (path := folder / table[key]).is_file():
                raise PlantError(f"[{section}] {key}: there is no file {path}.")
            table[key] = str(path)


def _seconds(key: str, text: object) -> float:
    try:
        seconds = parse_duration(str(text))
    except ValueError as error:
        raise PlantError(f"`{key}`: {error}.") from None
    if seconds < SHORTEST_EVERY:
        raise PlantError(f"`{key}` must be at least {SHORTEST_EVERY}s.")
    return seconds
