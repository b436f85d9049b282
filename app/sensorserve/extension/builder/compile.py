"""Runs a recipe's steps."""

import logging
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from sensorserve.common.host import available_cpus
from sensorserve.extension.builder.recipe import Recipe, Step, link_step
from sensorserve.extension.builder.toolchain import BuildError, Toolchain

log = logging.getLogger(__name__)


def build(recipe: Recipe, toolchain: Toolchain, folder: Path) -> Path:
    """Builds a library in `folder`, which it fills with intermediate files."""
    started = time.monotonic()
    steps = recipe.compile_steps(toolchain)
    link = link_step(recipe, toolchain, steps)
    log.info("Building %s with %s", link.output, toolchain.describe())
    run_steps(steps, folder)
    _run(link, folder)
    log.info("Built %s in %.0f s", link.output, time.monotonic() - started)
    return folder / link.output


def run_steps(steps: list[Step], folder: Path) -> None:
    """Runs independent steps in parallel, and stops at the first failure."""
    pool = ThreadPoolExecutor(available_cpus())
    try:
        in_order = sorted(steps, key=lambda step: not step.is_long)
        labels = {pool.submit(_run, step, folder): step.label for step in in_order}
        for number, finished in enumerate(as_completed(labels), 1):
            finished.result()
            log.info("[%d/%d] %s", number, len(steps), labels[finished])
    finally:
        pool.shutdown(cancel_futures=True)


def _run(step: Step, folder: Path) -> None:
    command = (*step.command, "-o", step.output)
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if run.returncode != 0:
        output = (run.stdout + run.stderr).strip()
        raise BuildError(
            f"The build failed at {step.label} with exit status {run.returncode}. It needs GCC 10 "
            f"or Clang 14 or later, on Linux; CXX chooses the compiler.\n{output[:4000]}"
        )
