"""Represents a tensor of text as the indices of its labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.convert.onnx.rules.values import check_size, constant


@dataclass(frozen=True)
class Text:
    """Holds text. Each value is an index into its own vocabulary, whose number is a constant."""

    codes: Any  # float32, so that a plan can hold them.
    vocabulary: Tensor  # Of the same shape.


class Vocabularies:
    """Holds the labels of each text input, and of each constant.

    A file does not list an input's labels. They are the texts that its nodes compare it with, so
    each comparison adds to them. That never changes an earlier label's index.
    """

    def __init__(self) -> None:
        self._indices: list[dict[str, int]] = []

    def add(self, labels: Iterable[str] = ()) -> int:
        """Starts a vocabulary, and returns its number."""
        self._indices.append({label: i for i, label in enumerate(dict.fromkeys(labels))})
        return len(self._indices) - 1

    def labels(self, number: int) -> list[str]:
        """Returns a vocabulary's labels, in the order of their indices."""
        return list(self._indices[number])

    def text(self, texts: Any) -> Text:
        """Returns a constant of these texts."""
        texts = np.asarray(texts, object)
        number = self.add(texts.flat)
        codes = torch.tensor([self._indices[number][text] for text in texts.flat]).float()
        return Text(codes.reshape(texts.shape), torch.full(texts.shape, number))

    def texts(self, x: Text) -> NDArray[Any]:
        """Returns the texts of a constant."""
        codes, numbers = constant(x.codes, "text").long().numpy(), x.vocabulary.numpy()
        texts = np.empty(codes.shape, object)
        for number in np.unique(numbers):
            texts[numbers == number] = np.array(self.labels(number), object)[
                codes[numbers == number]
            ]
        return texts

    def codes_of(self, x: Text, texts: Sequence[str]) -> Tensor:
        """Returns [*x's shape, texts]: the index of each text in each value's vocabulary.

        An empty text, which the service takes for a missing reading, is never added, and is -1.
        """
        check_size([*x.vocabulary.shape, len(texts)])
        numbers, places = x.vocabulary.unique(return_inverse=True)
        table = [
            [known.setdefault(text, len(known)) if text else known.get(text, -1) for text in texts]
            for known in (self._indices[number] for number in numbers.tolist())
        ]
        return torch.tensor(table, dtype=torch.float32)[places]
