"""Applies the flags of `sensorserve import` that name, label and scale a model's columns."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace
from typer import BadParameter

from sensorserve.model.card import Column, ModelCard
from sensorserve.model.categories import Category

_HORIZON_STEP = re.compile(r"\+\d+$")


@dataclass(frozen=True)
class ColumnFlags:
    """Holds what the flags say of the inputs, or of the outputs."""

    side: str  # "input" or "output".
    names: list[str] | None
    means: str | None
    scales: str | None

    def with_labels(self, categories: Mapping[str, Category]) -> list[str | Category] | None:
        """Returns the names as `sensorserve.save` takes them."""
        return [categories.get(name, name) for name in self.names] if self.names else None

    def renamed(self, columns: list[Column]) -> list[Column]:
        """Returns the columns with the names, of which there must be one for each."""
        names, count = self.names or [column.name for column in columns], len(columns)
        if len(names) != count or len(set(names) - {""}) != count:
            message = f"the network needs {count} different names"
            raise BadParameter(message, param_hint=f"--{self.side}")
        return [replace(column, name=name) for column, name in zip(columns, names, strict=True)]

    def scaled(self, columns: list[Column]) -> list[Column]:
        """Returns the columns with their means and scales."""
        if self.means is None and self.scales is None:
            return columns
        means = self._numbers(self.means, columns, 0, f"--{self.side}-mean")
        scales = self._numbers(self.scales, columns, 1, f"--{self.side}-scale")
        if min(scales) <= 0:
            raise BadParameter("a scale must be above 0", param_hint=f"--{self.side}-scale")
        triples = zip(columns, means, scales, strict=True)
        return [replace(column, mean=mean, scale=scale) for column, mean, scale in triples]

    def scaler(self, columns: list[Column]) -> tuple[list[float], list[float]] | None:
        """Returns the scaling of the columns that are numbers, as `sensorserve.save` takes it."""
        numbers = [column for column in self.scaled(columns) if not column.is_discrete]
        return ([c.mean for c in numbers], [c.scale for c in numbers]) if numbers else None

    def _numbers(
        self, text: str | None, columns: list[Column], neutral: float, flag: str
    ) -> list[float]:
        """Parses a list with a number for each column, or for each of a horizon's targets."""
        try:
            values = [neutral] * len(columns) if text is None else [*map(float, text.split(","))]
        except ValueError:
            values = []
        targets = list(dict.fromkeys(map(_target, columns)))
        if len(values) == len(targets):
            by_target = dict(zip(targets, values, strict=True))
            values = [by_target[_target(column)] for column in columns]
        if len(values) != len(columns) or not all(abs(value) < 1e38 for value in values):
            message = f"give {len(targets)} finite numbers, with commas between"
            raise BadParameter(message, param_hint=flag)
        for column, value in zip(columns, values, strict=True):
            if column.is_discrete and value != neutral:
                kind = "is a category" if column.labels else "holds whole numbers"
                raise BadParameter(
                    f"{column.name} {kind}, so give {neutral} for it", param_hint=flag
                )
        return values


def with_scaled_outputs(card: ModelCard, flags: ColumnFlags) -> ModelCard:
    """Returns the card with its outputs' scaling. A scaled `argmax`, as of bins, is a number."""
    if card.output_tensors:  # Their types are served as they are.
        return replace(card, outputs=flags.scaled(card.outputs))
    plain = [replace(c, type="number") if c.type == "integer" else c for c in card.outputs]
    pairs = zip(card.outputs, flags.scaled(plain), strict=True)
    outputs = [old if (new.mean, new.scale) == (0, 1) else new for old, new in pairs]
    return replace(card, outputs=outputs)


def with_units(card: ModelCard, units: Mapping[str, str]) -> ModelCard:
    """Returns the card with the units. That of a horizon's target is for each of its steps."""
    columns = card.inputs + card.outputs
    if unknown := units.keys() - {name for c in columns for name in (c.name, _target(c))}:
        raise BadParameter(f"there is no input or output {min(unknown)!r}", param_hint="--unit")
    columns = [replace(c, unit=units.get(c.name, units.get(_target(c), c.unit))) for c in columns]
    return replace(card, inputs=columns[: len(card.inputs)], outputs=columns[len(card.inputs) :])


def parse_categories(flags: list[str], names: list[str]) -> dict[str, Category]:
    """Parses each NAME=LABEL,LABEL,... The names are those of --input and --output."""
    categories = {}
    for text in flags:
        name = max((n for n in names if text.startswith(f"{n}=")), key=len, default=None)
        try:
            if name is None:
                raise ValueError(f"{text[:60]!r} is not NAME=LABEL,... for an --input or --output")
            if name in categories:
                raise ValueError(f"{name!r} is given twice")
            (labels,) = csv.reader([text[len(name) + 1 :]], skipinitialspace=True, strict=True)
            categories[name] = Category(name, labels)
        except (ValueError, csv.Error) as error:
            raise BadParameter(str(error), param_hint="--category") from None
    return categories


def _target(column: Column) -> str:
    return _HORIZON_STEP.sub("", column.name)
