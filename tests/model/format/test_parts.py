"""The work of saving and loading stays within bounds for long windows."""

import pytest
import torch
from torch import nn

import sensorserve
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.errors import SensorserveError
from sensorserve.model.format import parts
from sensorserve.model.format.file import read_model
from tests.support.modules import Function
from tests.support.sequence_models import Recurrent

HEADS, WINDOW = 4, 64
SCORES = HEADS * WINDOW**2  # For each row. The heads share a dimension with the rows.


@pytest.fixture(scope="module")
def attention():
    layer = nn.MultiheadAttention(HEADS, HEADS, batch_first=True)
    return Function(lambda x, attend: attend(x, x, x)[0].mean(1), layer)


def test_no_reference_runs_more_rows_than_a_part(tmp_path, monkeypatch, attention):
    rows = []

    def counted(self, x, real=Interpreter.__call__):
        rows.append(len(x))
        return real(self, x)

    monkeypatch.setattr(parts, "PART_VALUES", 7 * SCORES)  # The scores and softmax of three rows.
    monkeypatch.setattr(Interpreter, "__call__", counted)
    path = sensorserve.save(attention, torch.randn(32, WINDOW, HEADS), "m", tmp_path)
    assert max(rows) <= 17 < len(read_model(path).network.inputs)  # Tracing tries a few batches.
    rows.clear()
    sensorserve.load("m", tmp_path)
    assert max(rows) == 3

    monkeypatch.setattr(parts, "MAX_ROW_VALUES", SCORES)
    with pytest.raises(SensorserveError, match="holds over 16,384 values at once for each row"):
        sensorserve.load("m", tmp_path)


def test_a_grus_trace_does_not_grow_with_its_window(tmp_path, monkeypatch):
    traced, calls = [], []

    def export(*arguments, real=torch.export.export, **options):
        traced.append(len((program := real(*arguments, **options)).graph.nodes))
        return program

    monkeypatch.setattr(torch.export, "export", export)
    for window in (4, 1024):
        path = sensorserve.save(Recurrent(nn.GRU, 2, 3, 1), torch.ones(2, window, 2), "m", tmp_path)
        calls.append([call.name for call in read_model(path).network.graph.calls])
    assert calls[0] == calls[1]
    assert "aten.gru" in calls[1]
    assert traced[0] == traced[-1]
