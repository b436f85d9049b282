import pytest
import torch

from sensorserve import extension
from sensorserve.tables.reshape.concat import combine
from sensorserve.training.data.dataset import make_dataset
from sensorserve.training.options import TrainingOptions
from sensorserve.training.train import train
from tests.tables.helpers import read_file

ONE_CHOICE = {"hidden_features": 24, "activation": "silu", "noise": 0, "weight_decay": 0.01}


@pytest.fixture(autouse=True)
def one_thread(device):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def history(tmp_path):
    def history(columns, **options):
        rows = zip(*columns.values(), strict=True)
        lines = [",".join(columns), *(",".join(map(str, row)) for row in rows)]
        (tmp_path / "data.csv").write_text("\n".join(lines))
        return combine([read_file(tmp_path / "data.csv", **options)])

    return history


@pytest.fixture
def dataset(history):
    def dataset(columns, targets=("y",), inputs=(), lagged=False, **options):
        return make_dataset(history(columns, **options), targets, inputs, lagged=lagged)

    return dataset


@pytest.fixture
def fitted(device):
    def fitted(data, steps=600, **options):
        usual = {"fixed": ONE_CHOICE | {"steps": steps}, "seconds": 600}
        return train(data, TrainingOptions(kernels=extension.load(device), **usual | options))

    return fitted
