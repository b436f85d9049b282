"""`sensorserve export` writes a model as ONNX."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sensorserve.cli.options import ModelName, Models, Version
from sensorserve.errors import SensorserveError


def export(
    name: ModelName,
    onnx: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")],
    models: Models = Path("models"),
    version: Version = None,
) -> None:
    """Write a model with its scaling as ONNX, after checking that ONNX Runtime agrees with it."""
    from sensorserve.convert.onnx.to_onnx import to_onnx
    from sensorserve.registry.open import open_stored

    stored, model = open_stored(models, name, version)
    content = to_onnx(stored, model.predictor)
    try:
        onnx.write_bytes(content)
    except OSError as error:
        raise SensorserveError(f"Cannot write {onnx}: {error.strerror}") from error
    print(f"Wrote {onnx}")
