"""Lays a module's tensors out as named columns: one matrix of inputs, and one of outputs."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any, get_args

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from sensorserve.convert.nested import Path, children_of, leaves_of, position_of, rebuilt, value_at
from sensorserve.model.card import MAX_WHOLE, MAX_WINDOW, Column, TensorSpec, TensorType
from sensorserve.model.categories import Category

_Name = str | Category
_RESERVED = "features", "history", "predictions", "quality", "lower", "upper", "flags"  # By /v2.


@dataclass(frozen=True)
class Part:
    """One tensor that a module takes or gives, with its columns."""

    path: Path
    position: int  # Among all the leaves of the example or the result.
    spec: TensorSpec
    columns: list[Column]

    @property
    def dtype(self) -> torch.dtype:
        """The tensor's type."""
        return getattr(torch, self.spec.dtype)  # type: ignore[no-any-return]


def input_parts(example: Any, names: Any, argument_names: Sequence[str] = ()) -> list[Part]:
    """Returns a part for each of the example's tensors. `names` is shaped like it, or flat."""
    tensors = {path: value for path, value in leaves_of(example) if isinstance(value, Tensor)}
    if not tensors or any(t.dim() not in (1, 2, 3) or not t.numel() for t in tensors.values()):
        raise ValueError(
            "its example must be a tensor of [rows, inputs] or [rows, window, inputs], or a tuple "
            "or a dict of such tensors"
        )
    if len(rows := {len(tensor) for tensor in tensors.values()}) > 1:
        raise ValueError(f"its example's tensors must have the same rows, not {sorted(rows)}")
    windows = {tensor.shape[1] for tensor in tensors.values() if tensor.dim() == 3}
    if max(windows, default=1) > MAX_WINDOW:
        raise ValueError(f"its window is over {MAX_WINDOW:,} rows")
    given = _match(example, names, tensors, "inputs")
    parts, numbering = [], _default_names("x")
    for path in [*given, *(path for path in tensors if path not in given)]:
        tensor, its_names = tensors[path], given.get(path)
        width = _width(tensor)
        if its_names and len(its_names) == 1 and tensor.dim() == 2 and width in windows:
            width = 1  # One reading for each row of the window, as a padding mask has.
        name = _tensor_name(path, "input", argument_names)
        if its_names and len(its_names) != width:
            hint = " A window is [rows, window, inputs]." * (len(its_names) in tensor.shape[1:-1])
            raise _wrong_count(name, path, width, "inputs", hint)
        columns = [_column(n, tensor.dtype) for n in its_names or numbering(width)]
        columns = [
            replace(c, holds=_holds(tensor.dtype)) if c.type == "integer" else c for c in columns
        ]
        parts.append(Part(path, position_of(example, path), _spec(name, tensor, width), columns))
    return _checked(parts, "inputs")


def names_by_tensor(example: Any, names: list[Any]) -> dict[Any, Any]:
    """Shapes a flat list of names like the example. A mask of [rows, window] may take just one."""
    parts = input_parts(example, None)
    widths, window = [part.spec.columns for part in parts], window_of(parts)
    if len(names) != sum(widths):
        widths = [1 if part.spec.shape == [window] else part.spec.columns for part in parts]
    if len(names) != sum(widths):
        counts = " + ".join(map(str, widths))
        raise ValueError(f"its tensors have {counts} `inputs`, and {len(names)} are named")
    nested: dict[Any, Any] = {}
    for part, width, end in zip(parts, widths, accumulate(widths), strict=True):
        parent = reduce(lambda level, key: level.setdefault(key, {}), part.path[:-1], nested)
        parent[part.path[-1]] = names[end - width : end]
    return nested


def output_parts(result: Any, names: Any, rows: int) -> list[Part]:
    """Returns a part for each tensor of a result that is served.

    Those are the ones that `names` names, or else all but scalars, such as an auxiliary loss.
    """
    tensors = {
        p: y for p, y in leaves_of(result) if isinstance(y, Tensor) and y.dim() and y.numel()
    }
    given = _match(result, names, tensors, "outputs")
    parts, numbering = [], _default_names("y")
    for path in given or tensors:
        tensor, its_names, name = tensors[path], given.get(path), _tensor_name(path, "output")
        if tensor.is_complex():
            raise ValueError("it must return real numbers")
        if len(tensor) != rows:
            what = f"its result {name!r}" if path else "its result"
            fix = " To leave it out, give None in its place in `outputs`" * bool(path)
            raise ValueError(
                f"for {rows} rows {what} must be [{rows}, outputs], not {list(tensor.shape)}.{fix}"
            )
        width, count = _width(tensor), tensor[0].numel()
        columns = [_column(n, tensor.dtype) for n in its_names or numbering(width)]
        if len(columns) == width < count:
            steps = range(1, count // width + 1)
            columns = [replace(c, name=f"{c.name}+{step}") for step in steps for c in columns]
        if len(columns) != count:
            hint = " A Category output is an index, such as argmax gives." * bool(columns[0].labels)
            raise _wrong_count(name, path, width, "outputs", hint)
        as_served = tensor.float() if tensor.is_floating_point() else tensor
        parts.append(Part(path, position_of(result, path), _spec(name, as_served, count), columns))
    if not parts:
        raise ValueError(f"for {rows} rows it must return [{rows}, outputs], or several of those")
    return _checked(parts, "outputs")


def window_of(parts: Sequence[Part]) -> int:
    """Returns how many rows the longest of these inputs holds."""
    return max(part.spec.time_steps for part in parts)


def as_matrix(example: Any, parts: Sequence[Part]) -> Tensor:
    """Returns the example as float64 [rows, inputs] or [rows, window, inputs].

    A tensor that has fewer rows than the window is filled up with its first.
    """
    window, blocks = window_of(parts), []
    for part in parts:
        steps = part.spec.time_steps
        block = value_at(example, part.path).detach().cpu().reshape(-1, steps, part.spec.columns)
        if block.dtype == torch.int64 and (block.double().abs() > MAX_WHOLE).any():
            raise ValueError(f"its example holds a whole number over {MAX_WHOLE:,}")
        blocks.append(block.double()[:, torch.arange(steps - window, steps).clamp(min=0)])
    matrix = torch.cat(blocks, 2)
    return matrix if window > 1 else matrix[:, 0]


def argument_names(module: nn.Module, example: Any) -> list[str] | None:
    """Returns the names of `forward`'s parameters, or None if the example is its one argument."""
    if not isinstance(example, tuple | list | Mapping):
        return None
    signature = inspect.signature(module.forward)
    try:
        bound = (
            signature.bind(**example) if isinstance(example, Mapping) else signature.bind(*example)
        )
    except TypeError:
        try:
            signature.bind(example)
        except TypeError as error:
            raise ValueError(f"its example does not fit forward{signature}: {error}") from None
        return None
    kinds = {name: signature.parameters[name].kind for name in bound.arguments}
    return [name for name, kind in kinds.items() if kind != inspect.Parameter.VAR_POSITIONAL]


def not_float32(dtype: torch.dtype) -> ValueError:
    """Returns the refusal of a module, or an example, of this type."""
    return ValueError(
        f"the service computes in float32, and it or its example is {dtype}. Convert both with "
        ".float()"
    )


def _match(
    value: Any, names: Any, tensors: dict[Path, Tensor], side: str
) -> dict[Path, list[_Name]]:
    """Returns the names that were given for each tensor, in the order given."""
    widths = [_width(tensor) for tensor in tensors.values()]
    if (flat := _as_names(names)) and len(tensors) == 1:
        return dict.fromkeys(tensors, flat)
    if flat and len(flat) == sum(widths):
        ends = zip(tensors, widths, accumulate(widths), strict=True)
        return {path: flat[end - width : end] for path, width, end in ends}
    return dict(_match_structure(value, names, tensors, side, ()))


def _match_structure(
    value: Any, names: Any, tensors: dict[Path, Tensor], side: str, path: Path
) -> Iterator[tuple[Path, list[_Name]]]:
    if names is None:
        return
    if path in tensors and (flat := _as_names(names)):
        yield path, flat
        return
    children = children_of(value) or {}
    holding = [key for key in children if any(p[: len(path) + 1] == (*path, key) for p in tensors)]
    if isinstance(names, tuple | list) and children and len(names) in (len(children), len(holding)):
        names = dict(zip(children if len(names) == len(children) else holding, names, strict=True))
    if not isinstance(names, Mapping) or not names or not names.keys() <= children.keys():
        shapes = rebuilt(value, lambda _, v: list(v.shape) if isinstance(v, Tensor) else v)
        raise ValueError(
            f"`{side}` must have a list of names for each tensor of {str(shapes)[:300]}, in the "
            "same structure"
        )
    for key, its_names in names.items():
        yield from _match_structure(children[key], its_names, tensors, side, (*path, key))


def _as_names(names: Any) -> list[_Name] | None:
    """Returns a name, or a sequence of them, as a list. For anything else it returns None."""
    if isinstance(names, _Name):
        return [names]
    if isinstance(names, Mapping | set) or not hasattr(names, "__len__"):
        return None
    return list(names) if all(isinstance(name, _Name) for name in names) else None


def _default_names(letter: str) -> Callable[[int], list[_Name]]:
    numbers = itertools.count(1)
    return lambda count: [f"{letter}{next(numbers)}" for _ in range(count)]


def _width(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.dim() > 1 else 1


def _tensor_name(path: Path, kind: str, argument_names: Sequence[str] = ()) -> str:
    first, *rest = path or (kind,)
    if type(first) is int:
        first = argument_names[first] if first < len(argument_names) else f"{kind}_{first}"
    name = ".".join(map(str, [first, *rest]))
    return f"{name}_" if name in _RESERVED else name


def _spec(name: str, tensor: Tensor, columns: int) -> TensorSpec:
    dtype: Any = str(tensor.dtype).removeprefix("torch.")
    if dtype == "float64" or dtype not in get_args(TensorType):
        raise not_float32(tensor.dtype)
    return TensorSpec(name, dtype, list(tensor.shape[1:]), columns)


def _column(name: _Name, dtype: torch.dtype) -> Column:
    if isinstance(name, Category):
        return Column(name=str(name.name), mean=0, scale=1, type="category", labels=name.labels)
    kind: Any = "number" if dtype.is_floating_point else "integer"
    return Column(name=str(name), mean=0, scale=1, type=kind)


def _holds(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool or dtype.is_complex:
        return 0, 1
    return max(torch.iinfo(dtype).min, -MAX_WHOLE), min(torch.iinfo(dtype).max, MAX_WHOLE)


def _wrong_count(name: str, path: Path, count: int, side: str, hint: str) -> ValueError:
    subject = f"its tensor {name!r}" if path else "it"
    return ValueError(f"{subject} has {count} {side}, so it needs as many different names.{hint}")


def _checked(parts: list[Part], side: str) -> list[Part]:
    names = [column.name for part in parts for column in part.columns]
    if len(set(names) - {""}) != len(names):
        raise _wrong_count("", (), len(names), side, "")
    for part in parts:
        for column in (c for c in part.columns if c.labels and not part.dtype.is_floating_point):
            if len(column.labels or ()) - 1 > _holds(part.dtype)[1]:
                raise ValueError(f"{column.name!r} has more labels than {part.dtype} can number")
    return parts
