"""A .pt2 that another export would mend says how to export, and no other does."""

import pytest
import torch
from torch import nn

from sensorserve.convert.from_module import Interface
from sensorserve.convert.from_pt2 import read_exported
from sensorserve.model.format.file import ModelFileError
from tests.support.modules import Function

BOUNDED = ({0: torch.export.Dim("rows", max=100)},)
CASES = {
    "dropout in training mode": (nn.Dropout(), None, "which is random", True),
    "batch norm in training mode": (nn.BatchNorm1d(3), None, "keeps state", True),
    "a fixed batch size": (Function(lambda x: x.reshape(5, 3, 1).sum(1)), None, "fails for", True),
    "a bounded batch size": (nn.Linear(3, 1), BOUNDED, "holds only for", True),
    "an op outside the list": (Function(lambda x: x.lgamma()), None, "is not among", False),
}


@pytest.mark.parametrize("name", CASES)
def test_the_advice_follows_the_cause(tmp_path, name):
    module, shapes, words, advised = CASES[name]
    program = torch.export.export(module, (torch.randn(5, 3),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(ModelFileError, match=words) as caught:
        read_exported(tmp_path / "m.pt2", Interface())
    assert ("Export it as" in str(caught.value)) == advised
