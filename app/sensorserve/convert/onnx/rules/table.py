"""Holds the table of the ONNX ops that we accept, and what their rules share."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, get_args, get_origin

from numpy.typing import NDArray

from sensorserve.convert.onnx.rules.text import Vocabularies
from sensorserve.convert.onnx.rules.values import Computed

ML = "ai.onnx.ml"

Function = Callable[..., Any]
LandmarkKind = Literal["normal", "thresholds", "choices", "gaps"]


@dataclass(frozen=True)
class Rule:
    """Translates one op. Its function takes a Context, the node's inputs and then its attributes.

    It accepts just the attributes that it has parameters for, and of a `Literal` just those values.
    """

    function: Function
    # What it does with text. One that "moves" it only rearranges values, and is given the codes.
    text: Literal["refuses", "moves", "reads"]

    def refused_attributes(self, attributes: dict[str, Any]) -> Iterator[str]:
        """Yields each attribute, or value of one, that it does not accept."""
        parameters = _parameters(self.function)
        yield from (f"the attribute `{name}`" for name in attributes if name not in parameters)
        for name, parameter in parameters.items():
            value = attributes.get(name, parameter.default)
            is_choice = get_origin(parameter.annotation) is Literal
            if is_choice and value not in get_args(parameter.annotation):
                yield f"`{name}` = {str(value)[:40]}"


@cache
def _parameters(function: Function) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(function).parameters.items())[1:])


@dataclass(frozen=True)
class Landmark:
    """Says which values of a tensor the sample rows should give it.

    They are standard "normal" ones, ones at "thresholds", only the "choices", or "gaps" of NaN.
    """

    value: Computed
    kind: LandmarkKind
    points: Callable[[int], NDArray[Any]] | None  # For each place along its last axis.


@dataclass
class Findings:
    """Collects what the rules learn of a file's columns."""

    vocabularies: Vocabularies = field(default_factory=Vocabularies)
    landmarks: list[Landmark] = field(default_factory=list)
    imputed_doubles: set[str] = field(default_factory=set)  # The results of such Imputers.
    classes: list[Any] = field(default_factory=list)  # The last classifier's labels.


@dataclass(frozen=True)
class Context:
    """Tells a rule about its node."""

    op: str
    opset: int
    outputs: int
    findings: Findings

    def mark(self, x: Any, kind: LandmarkKind, points: Any = None) -> None:
        """Notes a landmark, if the tensor's values may each stand for one reading."""
        if isinstance(x, Computed) and not x.is_past_layer:
            self.findings.landmarks.append(Landmark(x, kind, points))


RULES: dict[tuple[str, str], Rule] = {}  # By domain and type.
# Each takes a node's inputs, and returns one call for it and the nodes before it, or None.
PATTERNS: dict[str, list[Function]] = {}


def rule(names: str, domain: str = "", text: Any = "refuses") -> Callable[[Function], Function]:
    """Registers the rule for these ops."""

    def add(function: Function) -> Function:
        RULES.update({(domain, name): Rule(function, text) for name in names.split()})
        return function

    return add
