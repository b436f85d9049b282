"""Names an ensemble's columns, and reads its example into a matrix of readings."""

import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from sensorserve.common.arrays import Float64Array
from sensorserve.convert.trees.source import Source
from sensorserve.model.card import Column, plain_columns
from sensorserve.model.categories import UNKNOWN, Category, label_text

_Name = str | Category
_NUMBER = re.compile(r"-?[\d.]+|true|false")
_GIVE_LABELS = "Name it in `inputs` by a Category, with its labels in the order of their codes"


class Example:
    """Holds an example's columns, in the order of the model's inputs."""

    def __init__(self, rows: Any, source: Source, inputs: Any) -> None:
        count, self.names = source.ensemble.inputs, list[str]()
        if hasattr(type(rows), "collect"):
            raise ValueError("its example is a lazy frame. Give its collect()")
        if hasattr(rows, "columns"):  # A frame, of pandas or Polars.
            keys = _frame_keys([*rows.columns], source, _names(inputs, "inputs"))
            self.names = keys if all(isinstance(key, str) for key in keys) else []
            columns = [rows[key] for key in keys]
            for key in (key for key, c in zip(keys, columns, strict=True) if len(c.shape) > 1):
                raise ValueError(f"its example has the column {key!r} more than once")
        else:
            matrix = np.asarray(rows.detach().cpu() if isinstance(rows, torch.Tensor) else rows)
            columns = [*matrix.T] if matrix.ndim == 2 else []
        if len(columns) != count or not len(columns[0]):
            raise ValueError(f"its example must be an array or a frame of [rows, {count} inputs]")
        self._values = [np.asarray(column) for column in columns]
        self.categories = {i for i, c in enumerate(columns) if _is_category(c, self._values[i])}
        self.booleans = {i for i, values in enumerate(self._values) if _are_booleans(values)}

    @property
    def is_float32(self) -> bool:
        """Whether NumPy would scale its numbers in float32."""
        types = [v.dtype for i, v in enumerate(self._values) if i not in self.categories]
        return bool(np.result_type(bool, *types) == np.float32)

    def readings(self, source: Source, inputs: list[Column]) -> Float64Array:
        """Returns [rows, inputs], with each category's codes."""
        readings = np.empty((len(self._values[0]), len(inputs)))
        for i, (column, values) in enumerate(zip(inputs, self._values, strict=True)):
            if values.dtype == object:
                values = np.array([np.nan if _is_null(v) else v for v in values], object)
            is_text = not _are_numbers(values)
            if column.labels:
                readings[:, i] = [*map(column.index_of, values)]
                # Numbers in an array are codes, as the boosters take them, unless all are labels.
                if not (unknown := readings[:, i] == UNKNOWN).any():
                    continue
                if i in self.categories:
                    raise ValueError(
                        f"its example has {column.name} = {label_text(values[unknown][0])!r}, "
                        f"which is not among the labels {column.labels[:30]}"
                    )
            elif is_text or (i in self.categories and i in source.categorical):
                raise ValueError(
                    f"{column.name!r} is not a number in its example, and {source.library} has "
                    f"kept no labels for it. {_GIVE_LABELS}"
                )
            readings[:, i] = values
        if np.isinf(readings).any():
            raise ValueError("its example holds infinity")
        return readings


def input_columns(source: Source, given: Any, example: Example | None) -> list[Column]:
    """Returns the inputs. Their names are those given, or the example's, or the library's."""
    count, wanted = source.ensemble.inputs, _names(given, "inputs")
    wanted = wanted or [*((example and example.names) or source.names or ())]
    wanted = wanted or [column.name for column in plain_columns("x", count)]
    names = _different(wanted, count, "inputs")
    for name, fitted in zip(names, known := [*map(_key, source.names or ())], strict=False):
        if _key(name) != fitted and _key(name) in known:
            raise ValueError(f"it was fitted on {known[:30]}, and `inputs` has another order")
    named = {i: name.labels for i, name in enumerate(wanted) if isinstance(name, Category)}
    kept = source.labels | _placed(source, named, example.categories if example else set())
    for i in example.booleans if example else ():  # scikit-learn keeps them as numbers.
        if kept.get(i) == ["0", "1"]:
            kept[i] = ["false", "true"]
    for i, labels in kept.items():
        if labels is None and i not in named:
            raise ValueError(
                f"{source.library} has cut short the labels of {names[i]!r}, since some are not "
                f"ASCII. {_GIVE_LABELS}"
            )
        if labels and set(named.get(i, labels)) != set(labels):
            raise ValueError(f"{names[i]!r} was fitted with other labels: {labels[:30]}")
    return [_column(name, kept.get(i) or named.get(i)) for i, name in enumerate(names)]


def output_columns(source: Source, given: Any) -> list[Column]:
    """Returns the outputs. A classifier has each target's probabilities, and then its class."""
    targets = len(source.classes) or source.ensemble.base_scores.size
    wanted = _names(given, "outputs") or [column.name for column in plain_columns("y", targets)]
    if not source.classes:
        if any(isinstance(name, Category) for name in wanted):
            raise ValueError("it is not a classifier, so none of its `outputs` can be a Category")
        return [_column(name) for name in _different(wanted, targets, "outputs")]
    ends = np.cumsum([len(labels) + 1 for labels in source.classes])
    of_targets = [wanted[end - 1] for end in ends] if len(wanted) == ends[-1] else wanted
    columns = []
    for name, target, classes in zip(
        _different(of_targets, targets, "outputs"), of_targets, source.classes, strict=True
    ):
        labels = _class_labels(target, classes) if isinstance(target, Category) else classes
        columns += [replace(_column(f"{name}_{label}"), probability=True) for label in labels]
        columns.append(_column(name, labels))
    if len(wanted) != len(columns):
        return columns
    pairs = zip(_different(wanted, len(columns), "outputs"), columns, strict=True)
    return [replace(column, name=name) for name, column in pairs]


def _class_labels(category: Category, classes: list[str]) -> list[str]:
    """Returns the library's labels, or those given if its own are only the classes' indices."""
    are_indices = classes == [str(i) for i in range(len(category.labels))]
    if set(category.labels) == set(classes):
        if are_indices and category.labels != classes:
            raise ValueError(
                f"{category.name!r} has the labels {classes[:30]} in another order, which could "
                "rename the classes or only list them. Give them in this order, or give other texts"
            )
        return classes
    if not are_indices:
        raise ValueError(f"{category.name!r} was fitted with other labels: {classes[:30]}")
    return category.labels


def _placed(source: Source, named: dict[int, list[str]], shown: set[int]) -> dict[int, list[str]]:
    """Finds the inputs of the labels that the library keeps in order, but without their columns.

    The caller has `named` some inputs' labels, and its example has `shown` which are categories.
    """
    lists, told = source.unplaced_labels, shown | named.keys()
    of_codes = {i for i, labels in named.items() if set(labels) not in map(set, lists)}
    guessed = source.categorical, told | source.categorical
    for positions in (told - of_codes, *(each - of_codes for each in guessed), told):
        if len(positions) == len(lists):
            placed = dict(zip(sorted(positions), lists, strict=True))
            if all(i in told or _is_sure(source, i, placed[i]) for i in placed):
                return placed
    if lists:
        raise ValueError(
            f"{source.library} has not kept which inputs have the labels {str(lists)[:300]}. "
            "Name each of them in `inputs` by a Category"
        )
    return {}


def _is_sure(source: Source, position: int, labels: list[str]) -> bool:
    """Returns whether labels may be given to an input that the library split as a category.

    That input may have held plain codes, and the labels be those of one that it split as a number.
    Text for the wrong input fails at once, but numbers would pass for each other.
    """
    codes = range(len(labels))
    if (last := source.last_codes.get(position, 0)) not in codes:
        return False
    if labels == [*map(str, codes)] or not any(map(_NUMBER.fullmatch, labels)):
        return True
    return not any(low in codes and high in codes[last:] for low, high in source.ranges.values())


def _frame_keys(keys: list[Any], source: Source, given: list[_Name]) -> list[Any]:
    """Returns the frame's columns for the model's inputs. If they have names, those decide."""
    by_key = {_key(str(key)): key for key in keys}
    for names in (source.names, [*map(_text, given)]):
        if names and all(_key(name) in by_key for name in names):
            return [name if name in keys else by_key[_key(name)] for name in names]
    if source.names and any(isinstance(key, str) for key in keys):
        lacking = next(name for name in source.names if _key(name) not in by_key)
        raise ValueError(f"it was fitted with the column {lacking!r}, which its example lacks")
    return keys


def _key(name: str) -> str:
    """Returns the name as LightGBM keeps it."""
    return name.replace(" ", "_")


def _text(name: _Name) -> str:
    return str(name.name if isinstance(name, Category) else name)


def _names(given: Any, side: str) -> list[_Name]:
    if given is None or isinstance(given, _Name):
        return [] if given is None else [given]
    is_list = hasattr(given, "__len__") and not isinstance(given, dict | set)
    if not is_list or not all(isinstance(name, _Name) for name in given):
        raise ValueError(f"`{side}` must be one list of names")
    return [*given]


def _different(wanted: Sequence[_Name], count: int, side: str) -> list[str]:
    names = [*map(_text, wanted)]
    if not len(names) == len(set(names) - {""}) == count:
        raise ValueError(f"`{side}` needs {count} different names, not {names[:30]}")
    return names


def _column(name: str, labels: list[str] | None = None) -> Column:
    kind: Any = "category" if labels else "number"
    return Column(name=name, mean=0, scale=1, type=kind, labels=labels)


def _is_null(value: object) -> bool:
    return label_text(value) is None or type(value).__name__ == "NAType"


def _are_numbers(values: Any) -> bool:
    if values.dtype != object:
        return values.dtype.kind in "biuf"
    return all(isinstance(value, Real | np.bool_) or _is_null(value) for value in values)


def _are_booleans(values: Any) -> bool:
    return isinstance(next((v for v in values if not _is_null(v)), None), bool | np.bool_)


def _is_category(column: Any, values: Any) -> bool:
    return str(column.dtype).lower().startswith(("categor", "enum")) or not _are_numbers(values)
