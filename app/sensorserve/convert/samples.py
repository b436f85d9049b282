"""Makes the sample rows that a model file keeps, with the module's outputs for them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sensorserve.model.card import ModelCard
from sensorserve.model.format.network import MAX_SAMPLES
from sensorserve.model.format.parts import split

GIVEN_SAMPLES = MAX_SAMPLES // 2
_REFUSES_VALUES = RuntimeError, IndexError, ValueError, AssertionError  # As an embedding may.


def sample_rows(
    module: Callable[[Tensor], Tensor], card: ModelCard, example: Tensor, part_rows: int
) -> tuple[Tensor, Tensor]:
    """Returns the example's rows and others near them, with the module's outputs.

    One row of zeros is a usual example, and alone it would test no weight of the first layer.
    """
    given = example[:GIVEN_SAMPLES]
    _check_labels(module, card, given[:1].expand(2, *given.shape[1:]))
    near = _near_rows(card, example, given)
    if not all(_takes(module, part) for part in module_parts(near, part_rows)):
        near = near[[_takes(module, torch.stack([row, row])) for row in near]]
    inputs = torch.cat([given, near if len(near) else given[:1]])
    outputs = torch.cat([module(part.clone()) for part in module_parts(inputs, part_rows)])
    if not (finite := outputs.isfinite().all(1))[: len(given)].all():
        raise ValueError("it gives NaN or infinity for its example")
    for column, values in zip(card.outputs, outputs[: len(given)].T, strict=True):
        if column.labels and not torch.isin(values, torch.arange(len(column.labels))).all():
            raise ValueError(
                f"its output {column.name!r} has {len(column.labels)} labels, so it must be an "
                f"index from 0 to {len(column.labels) - 1}, not {values.min():g} to "
                f"{values.max():g}"
            )
    return inputs[finite], outputs[finite]


def module_parts(x: Tensor, part_rows: int) -> Iterator[Tensor]:
    """Yields the rows in parts. None has one row alone, which a module's `squeeze` would lose."""
    return split(x, max(3, part_rows))


def _near_rows(card: ModelCard, example: Tensor, given: Tensor) -> Tensor:
    """Returns rows with noisy numbers, random categories, and gaps if the module takes NaN."""
    count, random = max(2, min(MAX_SAMPLES // 2, 2**16 // given[0].numel())), torch.Generator()
    near = given[torch.arange(count) % len(given)]
    noise = torch.randn(near.shape, generator=random.manual_seed(0))
    values = example.flatten(0, -2)
    spread = (values - values.nanmean(0)).square().nanmean(0).sqrt()
    numbers = torch.tensor([not column.is_discrete for column in card.inputs])
    near = near + noise * torch.where(spread > 0, spread, 1) * numbers
    for i, column in enumerate(card.inputs):
        if column.labels:
            near[..., i] = torch.randint(len(column.labels), near.shape[:-1], generator=random)
    if not card.fill_missing:
        gaps = (torch.rand(near.shape, generator=random) < 0.2) & numbers
        near[1::2] = near.masked_fill(gaps, torch.nan)[1::2]
    return near


def _check_labels(module: Callable[[Tensor], Tensor], card: ModelCard, rows: Tensor) -> None:
    """Refuses a category with more labels than the module has room for."""
    for i, column in enumerate(card.inputs):
        last = len(column.labels or ()) - 1
        if column.labels and not _takes(module, rows.index_fill(-1, torch.tensor(i), last)):
            raise ValueError(
                f"{column.name!r} has {len(column.labels)} labels, but it fails for the index of "
                f"the last, {column.labels[-1]!r}. Give one label for each index that it takes"
            )


def _takes(module: Callable[[Tensor], Tensor], rows: Tensor) -> bool:
    try:
        module(rows.clone(memory_format=torch.contiguous_format))
    except _REFUSES_VALUES:
        return False
    return True
