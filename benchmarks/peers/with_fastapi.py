"""FastAPI with Pydantic bodies, on uvloop and httptools. An async route is faster here."""

import os

from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.peers import load

app, run = FastAPI(), load(os.environ["PEER_ENGINE"])
Rows = list[list[float]]
Features = list[Rows] if os.environ.get("PEER_WINDOWS") else Rows


class PredictRequest(BaseModel):
    """Rows of readings or, for a model over time, windows of them."""

    features: Features


class PredictResponse(BaseModel):
    """A prediction for each row."""

    predictions: list[list[float]]


@app.post("/predict")
async def predict(request: PredictRequest) -> PredictResponse:
    """Predicts for one request, with no batching."""
    return PredictResponse(predictions=run(request.features))
