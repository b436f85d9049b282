"""pydantic in and out, on uvloop and httptools. The route is async, which is faster here."""

import os

from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.peers import load

app, run = FastAPI(), load(os.environ["PEER_ENGINE"])


class Question(BaseModel):
    features: list[list[float]]


class Answer(BaseModel):
    predictions: list[list[float]]


@app.post("/predict")
async def predict(question: Question) -> Answer:
    return Answer(predictions=run(question.features))
