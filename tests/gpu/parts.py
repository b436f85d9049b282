"""The parts of `make test-gpu`. Each is one process, with a time limit."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil

from sensorserve.common import host
from tests.support.needs import ROOT

LIMIT_SECONDS = 480


@dataclass(frozen=True)
class Tests:
    paths: str
    most_processes: int = 8

    def command(self, device, out):
        processes = min(self.most_processes, host.available_cpus())
        words = ["pytest", "-q", "-p", "no:benchmark", "-n", str(processes), f"--junitxml={out}"]
        # These two never use the device. ONNX's packages are large, and the other takes minutes.
        words += ["-m", "not emulated", "-k", "not onnx and not test_random_modules"]
        words += ["--device", device]
        return [*words, *["--full"] * (device == "cuda"), *self.paths.split()]

    def findings(self, out):
        cases = ElementTree.parse(out).findall(".//testcase")

        def having(*tags):
            found = ((case, each) for case in cases for each in case if each.tag in tags)
            return {
                f"{case.get('classname')}::{case.get('name')}": each.get("message", "")[:500]
                for case, each in found
            }

        failed, skipped = having("failure", "error"), having("skipped")
        # The service would not load a CPU variant that this host lacks.
        absent = [name for name, why in skipped.items() if why.startswith("this CPU lacks")]
        skipped = {name: why for name, why in skipped.items() if name not in absent}
        found = {"tests": len(cases) - len(absent), "failed": failed, "skipped": skipped}
        return found if found["tests"] else found | {"reason": "it ran no test"}


@dataclass(frozen=True)
class Benchmark:
    module: str

    def command(self, device, out):
        return [self.module, "--device", device, "--json", str(out)]

    def findings(self, out):
        return {"figures": json.loads(out.read_text())}


_SEQUENCES = "tests/compiler/lowering/test_sequence_models.py"
PARTS = {
    "ops": Tests("tests/ops --ignore tests/ops/test_transforms.py"),
    "transforms": Tests("tests/ops/test_transforms.py"),
    "models": Tests(
        f"tests/compiler --ignore {_SEQUENCES} tests/model/test_regressor.py "
        "tests/model/test_compile.py tests/model/test_compile_on_a_device.py "
        "tests/inference/test_scaling.py tests/inference/test_gpu_predictor.py"
    ),
    "sequences": Tests(_SEQUENCES),
    "saved-models": Tests("tests/gpu/model_checks.py", most_processes=1),
    "sanitizer": Tests("tests/gpu/sanitizer_checks.py"),
    "service": Tests("tests/gpu/service_checks.py", most_processes=1),
    "kernel-speed": Benchmark("benchmarks.gpu_kernel"),
    "host-speed": Benchmark("benchmarks.gpu_host"),
}


def run_part(part, device, limit=LIMIT_SECONDS):
    """Returns its entry in the report. It passes only if all of it ran, and nothing failed."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "findings")
        process = subprocess.Popen([sys.executable, "-m", *part.command(device, out)], cwd=ROOT)
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            _end(process)
            return {"status": "failed", "seconds": limit, "reason": "it ran out of time"}
        found = part.findings(out) if out.exists() else {"reason": "it reported nothing"}
    word = "failed" if status or "reason" in found else "passed"
    if word == "passed" and found.get("skipped"):
        word = "skipped"
    return {"status": word, "seconds": round(time.monotonic() - started), **found}


def verdict(parts, gpu):
    """Only a GPU can pass, and only with every part."""
    words = {part["status"] for part in parts.values()}
    if words & {"failed", "skipped"}:
        return "failed"
    return "incomplete" if "not run" in words else "passed" if gpu else "rehearsed"


def _end(process):
    for child in [*psutil.Process(process.pid).children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    process.wait()
