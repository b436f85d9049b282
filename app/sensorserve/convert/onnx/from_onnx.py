"""Converts an ONNX file into a model that gives ONNX Runtime's answers."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from sensorserve.compiler.graph import Graph
from sensorserve.convert.from_module import Interface, as_stored
from sensorserve.convert.onnx import file, outputs
from sensorserve.convert.onnx.inputs import Inputs, input_tensors
from sensorserve.convert.onnx.rules.table import Findings
from sensorserve.convert.onnx.rules.values import graph_between
from sensorserve.convert.onnx.runtime import RowRefusedError, Runtime, spell_out_imputers
from sensorserve.convert.onnx.sample_rows import Hints, candidate_rows, enlarged, hints_of
from sensorserve.convert.onnx.translate import check_supported, translate
from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.loading.verify import WrongAnswerError, verify
from sensorserve.model.card import Column, ModelCard
from sensorserve.model.format.file import Model, ModelFileError
from sensorserve.model.format.network import MAX_SAMPLES, Network, measure_shapes
from sensorserve.model.format.parts import in_parts
from sensorserve.model.format.row_independence import check_rows_are_independent, with_rows_apart
from sensorserve.model.format.whole_numbers import with_whole_numbers

_CANDIDATES, _CANDIDATE_VALUES = 512, 2**19  # The rows that are tried, and the most in them all.
_MIN_SAMPLES = 8


def read_onnx(
    path: Path,
    interface: Interface,
    window: int | None = None,
    scaled: Callable[[list[Column]], list[Column]] = lambda columns: columns,
) -> Model:
    """Returns the model in an ONNX file.

    `window` is for a file that leaves its length open. `scaled` adds the inputs' means and scales.
    """
    try:
        with torch.no_grad():
            return _read(path, interface, window, scaled)
    except OSError as error:
        raise ModelFileError(f"{path} cannot be read: {error.strerror or error}") from error
    except ValueError as error:
        raise ModelFileError(f"{path} cannot be imported: {str(error).rstrip('.')}.") from error


def _read(
    path: Path,
    interface: Interface,
    window: int | None,
    scaled: Callable[[list[Column]], list[Column]],
) -> Model:
    model, findings = file.parse(path), Findings()
    check_supported(model)
    tensors = input_tensors(model.graph, window, len(interface.inputs or ()))
    file.embed_external_data(model, path)
    inputs = Inputs(tensors, interface.inputs, findings.vocabularies)
    results = translate(model, inputs.values(), findings)
    parts = outputs.output_parts(results, interface.outputs, findings)
    result = outputs.joined(results, parts, inputs.matrix)
    spell_out_imputers(model, findings.imputed_doubles)
    columns, runtime = scaled(inputs.columns()), Runtime(model, inputs, parts)
    hints = hints_of(inputs.matrix, columns, findings.landmarks)
    card = ModelCard(
        inputs=[*map(_with_typical, columns, hints)],
        outputs=[column for part in parts.values() for column in part.columns],
        window=inputs.window,
        fill_missing=interface.fill_missing and not any(own.takes_nan for own in hints),
        float64_inputs=inputs.has_doubles,
        input_tensors=[part.spec for part in inputs.parts if part.path],
        output_tensors=[p.spec for p in parts.values() if p.path or len(p.spec.shape) > 1],
        output_dtype="float64" if result.dtype == torch.float64 else "float32",
        verified=True,
    )
    count = np.clip(_CANDIDATE_VALUES // inputs.matrix.meta.numel(), MAX_SAMPLES, _CANDIDATES)
    candidates = candidate_rows(inputs.matrix, columns, hints, int(count))
    try:
        rows, answers = _answered(runtime, candidates)
    except RowRefusedError:
        rows, answers = _answered(runtime, enlarged(candidates, columns, hints))
    _check_labels(runtime, card, rows[0], answers)
    runtime.check_rows_are_independent(rows[:MAX_SAMPLES], answers[:MAX_SAMPLES].numpy())
    if not interface.outputs:
        card = replace(card, outputs=outputs.with_scores_named(card.outputs, answers))
    graph = graph_between([inputs.matrix], [result])
    network = _verified(graph, rows, answers.to(result.dtype))
    return Model(network, with_whole_numbers(card, network))


def _with_typical(column: Column, hints: Hints) -> Column:
    typical = column.mean + column.scale * hints.typical
    return replace(column, typical=float(round(typical)) if column.is_discrete else typical)


def _answered(runtime: Runtime, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows for which ONNX Runtime gives finite outputs, and those outputs."""
    answers, cause = {}, "it gives NaN or infinity"
    for i, row in enumerate(candidates):
        try:
            if (np.abs(answer := runtime.answer(row)) < 1e38).all():
                answers[i] = answer
        except RowRefusedError as error:
            cause = str(error)
    if len(answers) < _MIN_SAMPLES:
        raise RowRefusedError(
            f"ONNX Runtime answers only {len(answers)} of {len(candidates)} made-up rows, which "
            f"are too few to check it: {cause}"
        )
    return candidates[[*answers]], torch.from_numpy(np.stack([*answers.values()]))


def _check_labels(runtime: Runtime, card: ModelCard, row: Tensor, answers: Tensor) -> None:
    """Refuses more labels than an input has room for, or fewer than an output needs."""
    for i, column in enumerate(card.inputs):
        try:
            if column.labels:
                runtime.answer(row.index_fill(-1, torch.tensor(i), len(column.labels) - 1))
        except RowRefusedError as error:
            raise ValueError(f"it fails for the last label of {column.name!r}: {error}") from error
    for column, values in zip(card.outputs, answers.T, strict=True):
        if column.labels and not torch.isin(values, torch.arange(len(column.labels))).all():
            raise ValueError(
                f"its output {column.name!r} has {len(column.labels)} labels, but gives indices "
                f"from {values.min():g} to {values.max():g}"
            )


def _verified(graph: Graph, rows: Tensor, answers: Tensor) -> Network:
    """Returns the network with the first rows, once its compiled form answers them all rightly."""
    measure_shapes(graph, rows)
    stored = as_stored(with_rows_apart(graph), rows)
    # A NaN that is cast to a whole number makes its row bad, whatever ONNX Runtime makes of it.
    if (has_gap := rows.isnan().flatten(1).any(1)).any():
        unchecked = Network(stored, rows, answers)
        kept = in_parts(unchecked.run_reference, rows, unchecked.part_rows).isfinite().all(1)
        rows, answers = rows[kept | ~has_gap], answers[kept | ~has_gap]
    network = Network(stored, rows[:MAX_SAMPLES].clone(), answers[:MAX_SAMPLES].clone())
    check_rows_are_independent(network)
    try:
        runner = CpuRunner(stored)
        verify(Network(stored, rows, answers), runner)
        verify(network, runner)  # As each load will.
    except (OverflowError, WrongAnswerError) as error:
        cause = str(error).replace("the original module", "ONNX Runtime")
        raise ValueError(f"its translation does not give its answers: {cause}") from error
    return network
