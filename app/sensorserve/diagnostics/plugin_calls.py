"""Checks each call that a model makes of a plug-in's op, on the model's own arguments."""

import math
from collections.abc import Iterable
from itertools import chain, repeat

import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node, leaves
from sensorserve.compiler.passes.plugin_references import FunctionCall, describe
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.errors import is_out_of_memory
from sensorserve.ops.opinfo.info import TOLERANCES, Sample
from sensorserve.ops.plugin_reference import PluginError

_TOLERANCE = 1e-4
_MOST_ROUNDING = 1e-3  # Of a column's size. A reference that rounds worse excuses no more.
_MOST_VALUES = 1 << 22  # In all the arguments and results that are kept from one batch.


@torch.no_grad()
def check_plugin_calls(
    graph: Graph,
    calls: list[FunctionCall],
    batches: Iterable[Tensor],
    device: torch.device,
    probes: Iterable[Tensor] = (),
) -> None:
    """Raises PluginError unless each call gives its reference's result, in every batch.

    The graph is compiled as it is for serving, so each kernel gets the strides that it will then.
    `probes` are made-up rows. An op may refuse them, or give a number where its reference has none.
    """
    wanted = leaves([(call.result, call.args, call.kwargs) for call in calls])
    taps = list(dict.fromkeys(leaf for leaf in wanted if isinstance(leaf, Node)))
    run = Compiled(Graph(graph.inputs, graph.calls, [*graph.outputs, *taps]).to(device), list)
    per_row = sum(math.prod(n or 1 for n in tap.shape) for tap in taps if tap.shape)
    most_rows, unproven = max(64, _MOST_VALUES // max(1, per_row)), list(calls)
    for x, is_probe in chain(zip(batches, repeat(False)), zip(probes, repeat(True))):
        x = x[:most_rows]
        try:
            results = run(x.to(device))[len(graph.outputs) :]
            results = [y.cpu() if isinstance(y, Tensor) else y for y in results]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if is_probe:
                continue
            cause = str(error).partition("\n")[0][:200]
            raise PluginError(f"at batch size {len(x)} it fails on {device}: {cause}") from error
        values = dict(zip(taps, results, strict=True))
        for call in calls:
            sample, result = call.sample(values), values[call.result]
            if fault := _fault(call, sample, result, is_probe):
                raise PluginError(
                    f"{call.plugin.info.name}{describe(sample.args, sample.kwargs)} differs from "
                    f"its reference on {device}: {fault}"
                )
            if not is_probe and (result.isfinite().any() or not result.numel()):
                unproven = [other for other in unproven if other is not call]
    if unproven:
        raise PluginError(
            f"{unproven[0].plugin.info.name} gives only NaN or infinity for its sample rows, so it "
            "cannot be checked. Save it with an example for which the op gives numbers"
        )


def _fault(call: FunctionCall, sample: Sample, result: Tensor, is_probe: bool) -> str | None:
    """Describes the first wrong value. On a step's edge, the float32 reference's is right too."""
    exact, plain = (call.reference(sample, dtype) for dtype in (torch.float64, torch.float32))
    if not result.shape == exact.shape == plain.shape:
        return f"its shape is {list(result.shape)}, and should be {list(exact.shape)}"
    if not result.numel():
        return None
    if result.is_floating_point() or result.is_complex():
        wide = torch.complex128 if result.is_complex() else torch.float64
        allowed = _allowed_error(exact.to(wide), plain.to(wide), result.dtype)
        near = [_within(result.to(wide), y.to(wide), allowed) for y in (exact, plain)]
    else:
        near = [result == (y.double() if y.is_floating_point() else y) for y in (exact, plain)]
    wrong = ~(near[0] | near[1]) & (exact.isfinite() if is_probe else True)
    if not wrong.any():
        return None
    return f"it gives {result[wrong][0].item():.10g} for {exact[wrong][0].item():.10g}"


def _allowed_error(exact: Tensor, plain: Tensor, dtype: torch.dtype) -> Tensor:
    """Allows a share of each value, and more in a column whose terms cancel in any float32 code."""
    size, rounding = (y.abs().nan_to_num(posinf=0) for y in (exact, plain - exact))
    columns = size.shape[-1] if size.dim() > 1 else 1
    largest, rounding = (y.reshape(-1, columns).amax(0) for y in (size, rounding))
    cancelling = torch.minimum(10 * rounding + 1e-6 * largest, _MOST_ROUNDING * largest)
    tolerance = max(_TOLERANCE, TOLERANCES.get(dtype, 0))
    return tolerance * (size + min(size.max().item() or 1, 1)) + cancelling


def _within(result: Tensor, expected: Tensor, allowed: Tensor) -> Tensor:
    same = (result == expected) | (result.isnan() & expected.isnan())
    return same | ((result - expected).abs() <= allowed)
