"""Small models for tests."""

import torch

from sensorserve.inference.pipeline import predict
from sensorserve.inference.request import InferenceRequest
from sensorserve.model import SensorRegressor
from sensorserve.model.card import Column, ModelCard
from sensorserve.model.format.file import Model
from sensorserve.model.format.network import Network


def small_model(inputs=("a", "b"), outputs=("y",), seed=0):
    torch.manual_seed(seed)
    card = ModelCard(
        inputs=[Column(name=name, mean=10, scale=2, min=0, max=20) for name in inputs],
        outputs=[Column(name=name, mean=100, scale=5) for name in outputs],
    )
    return Model(
        Network.from_regressor(SensorRegressor(len(inputs), 6, len(outputs), 2, "elu")), card
    )


def predict_with_intervals(model, readings):
    return predict(model, InferenceRequest(readings, intervals=True))
