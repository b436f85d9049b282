"""Runs the onnx package's own node tests. Each case passes or is refused by name."""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
import torch
from onnx.backend.test.case import node as node_cases

from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.convert.onnx.rules.table import RULES, Findings
from sensorserve.convert.onnx.rules.text import Text
from sensorserve.convert.onnx.rules.values import Computed, UnsupportedError, graph_between
from sensorserve.convert.onnx.translate import check_supported, translate
from sensorserve.model.format.allowed_ops import is_allowed
from tests.support.needs import ROOT

ACCEPTED = {name for _, name in RULES} | {"If"}


def cases():
    """Returns the cases of the ops that we accept. A module makes its cases as it is imported."""
    wanted = {name.lower() for name in ACCEPTED}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.walk_packages(node_cases.__path__, f"{node_cases.__name__}."):
            short = module.name.rpartition(".")[2].replace("_", "")
            if any(short.startswith(name) or name.startswith(short) for name in wanted):
                importlib.import_module(module.name)
    return [
        case
        for case in node_cases._NodeTestCases
        if "_expanded" not in case.name and {n.op_type for n in case.model.graph.node} <= ACCEPTED
    ]


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def answers(model, arrays, computed):
    """Yields the outputs for each of three rows. The first `computed` inputs are readings."""
    findings, inputs, readings = Findings(), {}, {}
    for i, (value, array) in enumerate(zip(model.graph.input, arrays, strict=True)):
        is_text = array.dtype.kind in "OU"
        text = findings.vocabularies.text(array) if is_text else None
        x = given = text.codes if is_text else torch.tensor(array)
        if i < computed and array.size:
            x = Computed.input(given.shape, given.dtype)
            readings[x] = torch.stack([given] * 3)
        inputs[value.name] = Text(x, text.vocabulary) if is_text else x
    for y in translate(model, inputs, findings).values():
        yield [evaluated(each, readings, findings) for each in (y if isinstance(y, list) else [y])]


def evaluated(y, readings, findings):
    """Returns a value for each of three rows."""
    if isinstance(y, Text):
        codes = evaluated(y.codes, readings, findings)
        return [findings.vocabularies.texts(Text(torch.tensor(row), y.vocabulary)) for row in codes]
    if not isinstance(y, Computed):
        return [y.numpy()] * 3
    graph = graph_between([*readings], [y])
    assert all(is_allowed(call.op) for call in graph.calls)
    return Interpreter(graph)(*readings.values())[0].numpy()


def check(case):
    """Raises UnsupportedError if it is refused, even with all inputs but the first as weights."""
    check_supported(case.model)
    ((given, wanted),) = case.data_sets
    arrays = [*map(as_array, given)]
    for computed in range(len(arrays), -1, -1):
        try:
            results = [*answers(case.model, arrays, computed)]
            break
        except UnsupportedError as error:
            if "computed from the inputs" not in str(error) or not computed:
                raise
    for ours, theirs in zip(results, wanted, strict=True):
        for rows, right in zip(ours, theirs if isinstance(theirs, list) else [theirs], strict=True):
            right = as_array(right)
            assert len(rows) == 3
            for row in rows:
                if right.dtype.kind == "f":
                    assert (row.shape, row.dtype) == (right.shape, right.dtype)
                    np.testing.assert_allclose(row, right, case.rtol, max(case.atol, 1e-6))
                elif right.dtype.kind in "OU":
                    assert row.tolist() == right.tolist()
                else:
                    np.testing.assert_array_equal(row, right, strict=True)


def test_each_case_passes_or_is_refused_by_name():
    passed, refused, wrong = 0, {}, {}
    for case in cases():
        try:
            check(case)
            passed += 1
        except UnsupportedError as error:
            refused[case.name] = str(error)
        except Exception as error:
            wrong[case.name] = f"{type(error).__name__}: {str(error).strip()[:200]}"
    assert wrong == {}
    assert all(
        re.search(r"not supported: (\w+ with|the type|the op|an input of) ", t)
        for t in refused.values()
    )
    page = " ".join((ROOT / "docs/onnx.md").read_text().split())
    total = passed + len(refused)
    assert f"onnx {onnx.__version__} has {total:,} node tests" in page
    assert f"{passed:,} pass, and {len(refused)} are refused by name" in page


def test_the_manual_lists_the_ops():
    table = (ROOT / "docs/onnx.md").read_text().partition("| Kind | Ops |")[2].partition("\n\n")[0]
    assert {op for row in table.splitlines()[2:] for op in row.split("|")[2].split()} == ACCEPTED
