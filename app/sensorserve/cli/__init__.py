"""The command line. Results go to stdout, progress and logs to stderr.

Commands import torch only when they run, so that `--help` is quick.
"""

import sys

import typer

from sensorserve.cli.build import build
from sensorserve.cli.check import check
from sensorserve.cli.serve import serve
from sensorserve.cli.train import train
from sensorserve.errors import SensorserveError
from sensorserve.logs import show_logs

app = typer.Typer(
    help="Serves sensor models on compiled, self-checked kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, build, check, train):
    app.command()(command)


def main() -> None:
    show_logs()
    try:
        app(prog_name="sensorserve")
    except SensorserveError as error:
        sys.exit(f"error: {error}")
