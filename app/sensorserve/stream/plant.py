"""Reads PLANT.toml, and names its mistakes."""

import difflib
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from sensorserve.common.conditions import Condition, ConditionError
from sensorserve.common.durations import parse_duration, write_duration
from sensorserve.errors import SensorserveError
from sensorserve.feedback.observation import MAX_NAME
from sensorserve.model.card import ModelCard
from sensorserve.tables.select.where import rows_meeting
from sensorserve.tables.table import number_table

MAX_BYTES, MAX_ASSETS = 16 * 2**20, 10_000
SHORTEST_EVERY = 0.1
PARTS = "_lower", "_upper", "_quality"  # Over OPC UA, each may have a node of its own.
_PERIOD_TOLERANCE = 0.1

Addresses = dict[str, Annotated[str, Meta(min_length=1, max_length=1024)]]
Shape = TypeVar("Shape", bound=Struct)


class PlantError(SensorserveError):
    """PLANT.toml has a mistake."""


class Mqtt(Struct, forbid_unknown_fields=True):
    url: str
    ca: str | None = None
    certificate: str | None = None
    key: str | None = None


class OpcUa(Struct, forbid_unknown_fields=True):
    url: str
    security: Literal["Basic256Sha256", "Aes128Sha256RsaOaep", "Aes256Sha256RsaPss"] | None = None
    certificate: str | None = None
    key: str | None = None
    server_certificate: str | None = None
    write_status: bool = True


class Asset(Struct, forbid_unknown_fields=True):
    inputs: Addresses
    outputs: Addresses = {}
    measured: Addresses = {}
    tags: Addresses = {}  # Others, for `running_when`.
    steady: list[str] = []  # Those that are only sent when they change.
    running_when: str | None = None

    @property
    def readings(self) -> Addresses:
        return self.inputs | self.tags


class Plant(Struct, forbid_unknown_fields=True, kw_only=True):
    url: str
    model: str
    every: float | None = None  # These three are in seconds.
    period: float | None = None
    stale_after: float | None = None
    check_sensors: bool | None = None
    record: bool = True
    mqtt: Mqtt | None = None
    opcua: OpcUa | None = None
    assets: dict[str, Asset]


def read_plant(path: Path) -> Plant:
    """Makes every check that needs neither the service nor the plant."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise PlantError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB.")
        document = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise PlantError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PlantError(f"{path} is not UTF-8, as TOML must be. Save it as that.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PlantError(f"{path} is not valid TOML: {error}") from None
    for key in document.keys() & {"every", "period", "stale_after"}:
        document[key] = _seconds(key, document[key])
    for key, shape in ("mqtt", Mqtt), ("opcua", OpcUa):
        if key in document:
            document[key] = _convert(
                _with_files(document[key], key, path.parent), shape, f"[{key}]"
            )
    if isinstance(assets := document.get("assets"), dict):
        document["assets"] = {k: _convert(v, Asset, f"[assets.{k}]") for k, v in assets.items()}
    plant = _convert(document, Plant, str(path))
    if (plant.mqtt is None) == (plant.opcua is None):
        raise PlantError(f"{path} needs either an [mqtt] or an [opcua] table.")
    if not 1 <= len(plant.assets) <= MAX_ASSETS:
        raise PlantError(f"{path} needs 1 to {MAX_ASSETS:,} tables such as [assets.unit-1].")
    for name, asset in plant.assets.items():
        _check_asset(name, asset, plant)
    return plant


def addresses(plant: Plant, *sections: str) -> Iterator[tuple[str, str]]:
    """Yields each topic or node of these sections, with its place in the file."""
    for name, asset in plant.assets.items():
        for section in sections:
            for key, address in getattr(asset, section).items():
                yield address, f"[assets.{name}] {section}.{key}"


def check_addresses(plant: Plant) -> None:
    """Refuses to write over anything. Call it once each address has its one spelling."""
    readings = dict(addresses(plant, "inputs", "tags"))
    for section in ("measured", "outputs"):
        for address, place in addresses(plant, section):
            if address in readings:
                raise PlantError(f"{place} is {address!r}, and so is {readings[address]}.")
            readings[address] = place
    for name, asset in plant.assets.items():
        seen: dict[str, str] = {}
        for key, address in asset.inputs.items():
            if (first := seen.setdefault(address, key)) != key:
                raise PlantError(f"[assets.{name}] has {address!r} for both {first} and {key}.")


def check_model(plant: Plant, card: ModelCard) -> None:
    inputs, outputs = ([column.name for column in side] for side in (card.inputs, card.outputs))
    writable = [name + part for name in outputs for part in ("", *PARTS * bool(plant.opcua))]
    for name, asset in plant.assets.items():
        for section, known in ("inputs", inputs), ("outputs", writable), ("measured", outputs):
            _require_known(
                getattr(asset, section), known, f"[assets.{name}] {section}", plant.model
            )
        if lacking := [each for each in inputs if each not in asset.inputs]:
            raise PlantError(
                f"[assets.{name}] inputs lacks {lacking[0]!r}, which {plant.model} needs."
            )
    period = card.period or plant.period
    if plant.every is None and period is None:
        raise PlantError(
            f'{plant.model} was trained without times, so give `every`, such as "10s".'
        )
    for key in ("period", "every") if card.window > 1 else ("period",):
        if (
            period
            and (given := getattr(plant, key))
            and abs(given / period - 1) > _PERIOD_TOLERANCE
        ):
            raise PlantError(
                f"`{key}` is {write_duration(given)}, but {plant.model} needs a row every "
                f"{write_duration(period)}. Leave it out."
            )
    if period and period < SHORTEST_EVERY and (card.window > 1 or plant.every is None):
        raise PlantError(
            f"{plant.model} has a row every {period:g}s; a stream's limit is {SHORTEST_EVERY}s."
        )


def _check_asset(name: str, asset: Asset, plant: Plant) -> None:
    place = f"[assets.{name[:MAX_NAME]}]"
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        raise PlantError(f"{place}: an asset's name has 1 to {MAX_NAME} printable characters.")
    if not asset.inputs:
        raise PlantError(f"{place} has no inputs.")
    if both := asset.inputs.keys() & asset.tags.keys():
        raise PlantError(f"{place} has {min(both)!r} in both inputs and tags.")
    if asset.measured and not plant.record:
        raise PlantError(f"{place} has `measured`, whose readings come from the record; it is off.")
    _require_known(asset.steady, asset.readings, f"{place} steady", "the asset")
    if asset.running_when is not None:
        try:
            condition = Condition(asset.running_when)
            _require_known(condition.columns, asset.readings, f"{place} running_when", "the asset")
            rows_meeting(condition, number_table({name: [0.0] for name in condition.columns}))
        except ConditionError as error:
            raise PlantError(f"{place} running_when: {error}") from None


def _require_known(names: Collection[str], known: Collection[str], place: str, owner: str) -> None:
    for name in (name for name in names if name not in known):
        folded = {each.casefold(): each for each in known}
        nearest = folded[difflib.get_close_matches(name.casefold(), folded, 1, 0)[0]]
        raise PlantError(
            f"{place} has {name[:80]!r}, which {owner} lacks. The nearest is {nearest!r}."
        )


def _convert(table: Any, shape: type[Shape], place: str) -> Shape:
    if isinstance(table, dict):
        if secret := next(
            (key for key in table if key in ("username", "password", "api_key")), None
        ):
            raise PlantError(f"{place} has `{secret}`. Secrets come from the environment.")
        if shape is not Plant and (stray := table.keys() & {*Plant.__struct_fields__} - {"url"}):
            raise PlantError(f"{place} has `{min(stray)}`, which belongs above the first table.")
        _require_known(table, shape.__struct_fields__, place, "this release")
    try:
        return msgspec.convert(table, shape)
    except msgspec.ValidationError as error:
        raise PlantError(f"{place}: {str(error).replace('$.', '')}.") from None


def _with_files(table: Any, section: str, folder: Path) -> Any:
    """Takes the paths of certificates and keys as relative to the file."""
    for key in ("ca", "certificate", "key", "server_certificate"):
        if isinstance(table, dict) and isinstance(table.get(key), str):
            if not (path := folder / table[key]).is_file():
                raise PlantError(f"[{section}] {key}: there is no file {path}.")
            table[key] = str(path)
    return table


def _seconds(key: str, text: object) -> float:
    try:
        seconds = parse_duration(str(text))
    except ValueError as error:
        raise PlantError(f"`{key}`: {error}.") from None
    if seconds < SHORTEST_EVERY:
        raise PlantError(f"`{key}` must be at least {SHORTEST_EVERY}s.")
    return seconds
