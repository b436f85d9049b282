"""FastAPI with Pydantic bodies, on uvloop and httptools. An async route is faster here."""

import os

from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.peers import load

app, run = FastAPI(), load(os.environ["PEER_ENGINE"])


class PredictRequest(BaseModel):
    """Rows of readings."""

    features: list[list[float]]


class PredictResponse(BaseModel):
    """A prediction for each row."""

    predictions: list[list[float]]


@app.post("/predict")
async def predict(request: PredictRequest) -> PredictResponse:
    """Predicts for one request, with no batching."""
    return PredictResponse(predictions=run(request.features))
