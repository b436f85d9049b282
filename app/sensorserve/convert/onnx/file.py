"""Reads an ONNX file, with the external data in its own folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto

MAX_BYTES = 2**30  # Of the file and its external data together.
_MAX_NODES = 100_000


def parse(path: Path) -> ModelProto:
    """Returns the file's model, or raises ValueError. Its external data is not read yet."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES:,} bytes")
    model, content = ModelProto(), path.read_bytes()
    try:
        model.ParseFromString(content)
    except Exception as error:  # Protobuf's own DecodeError, or a RecursionError.
        is_pointer = content.startswith(b"version https://git-lfs")
        cause = "a Git LFS pointer: fetch it with git lfs pull" if is_pointer else "damaged"
        raise ValueError(f"it is not a whole ONNX file. It is {cause}") from error
    if not (model.graph.input and model.graph.output and model.opset_import):
        raise ValueError("it is not a whole ONNX file: it lacks its inputs, outputs or opsets")
    if len(model.graph.node) > _MAX_NODES:
        raise ValueError(f"it has over {_MAX_NODES:,} nodes")
    return model


def embed_external_data(model: ModelProto, path: Path) -> None:
    """Copies each tensor's external data into the model, so that nothing later opens a file."""
    folder, room = path.parent.resolve(), MAX_BYTES - path.stat().st_size
    for tensor in _tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            fields = {entry.key: entry.value for entry in tensor.external_data}
            tensor.raw_data = content = _external_bytes(folder, fields, room)
            tensor.data_location, room = TensorProto.DEFAULT, room - len(content)
        del tensor.external_data[:]


def _tensors(message: Any) -> Iterator[TensorProto]:
    """Yields every tensor in a message, wherever it is nested."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(child)


def _external_bytes(folder: Path, fields: dict[str, str], room: int) -> bytes:
    location = Path(fields.get("location", ""))
    subject = f"its external data {str(location)[:200]!r}"
    try:
        source = (folder / location).resolve()
    except (OSError, RuntimeError, ValueError) as error:  # A loop of links, or a null character.
        raise ValueError(f"{subject} is not a usable path") from error
    if location.is_absolute() or ".." in location.parts or not source.is_relative_to(folder):
        raise ValueError(f"{subject} is outside the file's own folder")
    if not source.is_file():
        raise ValueError(f"{subject} is not a file in its folder. Copy it there too")
    size, offset = source.stat().st_size, fields.get("offset", "0")
    if not (offset.isdecimal() and fields.get("length", "0").isdecimal()):
        raise ValueError(f"{subject} has an offset or a length that is no number")
    length = int(fields.get("length", size - int(offset)))
    if not 0 <= length <= size - int(offset):
        raise ValueError(f"{subject} is cut short")
    if length > room:
        raise ValueError(f"with its external data it is over {MAX_BYTES:,} bytes")
    with source.open("rb") as file:
        file.seek(int(offset))
        return file.read(length)
