"""One of several worker processes: its share of the cores and GPUs, and their common folder."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from sensorserve.common.files import write_atomically

Shared = TypeVar("Shared")
_VARIABLE = "_SENSORSERVE_WORKER"


@dataclass(frozen=True)
class Worker:
    """A worker process. The workers share state through files in `folder`."""

    index: int
    count: int
    folder: Path
    supervisor: int  # Its process id.

    @staticmethod
    def current() -> "Worker | None":
        """Returns this process's worker, or None if it serves alone."""
        if _VARIABLE not in os.environ:
            return None
        index, count, folder, supervisor = json.loads(os.environ[_VARIABLE])
        return Worker(index, count, Path(folder), supervisor)

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that make a new process this worker."""
        fields = self.index, self.count, str(self.folder), self.supervisor
        return {_VARIABLE: json.dumps(fields), "PROMETHEUS_MULTIPROC_DIR": str(self.folder)}

    def ready_file(self, pid: int) -> Path:
        """Returns the file that the worker creates once it is serving."""
        return self.folder / f"ready-{pid}"

    def read(self, name: str, shape: type[Shared]) -> Shared | None:
        """Returns a value that some worker has shared, if any has."""
        try:
            return msgspec.json.decode((self.folder / name).read_bytes(), type=shape)
        except FileNotFoundError:
            return None

    def write(self, name: str, value: object) -> None:
        """Shares a value with the other workers. On a full disk they keep what they had."""
        with contextlib.suppress(OSError):
            write_atomically(self.folder / name, msgspec.json.encode(value))

    def agree(self, name: str, proposal: str) -> str:
        """Returns what the first worker proposed under this name."""
        link = self.folder / name
        with contextlib.suppress(FileExistsError):
            link.symlink_to(proposal)  # Unlike a file, it appears with its content.
        return str(link.readlink())

    def share(self, cpus: int) -> int:
        """Returns how many of these CPUs are this worker's."""
        return max(1, cpus // self.count + (self.index < cpus % self.count))

    def take_gpu(self, gpus: int) -> None:
        """Hides all GPUs but this worker's. It must run before CUDA starts."""
        if gpus > 1:
            named = os.environ.get("CUDA_VISIBLE_DEVICES")
            visible = named.split(",") if named else [str(i) for i in range(gpus)]
            os.environ["CUDA_VISIBLE_DEVICES"] = visible[self.index % gpus].strip()
