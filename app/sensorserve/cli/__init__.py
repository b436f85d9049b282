"""The command line. Results go to stdout, progress and logs to stderr.

Commands import torch only when they run, so that `--help` is quick.
"""

import sys

import typer

from sensorserve.cli.build import build
from sensorserve.cli.check import check
from sensorserve.cli.compare import compare
from sensorserve.cli.evaluate import evaluate
from sensorserve.cli.export import export
from sensorserve.cli.import_ import import_model
from sensorserve.cli.inspect import inspect
from sensorserve.cli.predict import predict
from sensorserve.cli.release import promote, rollback, shadow
from sensorserve.cli.report import report
from sensorserve.cli.serve import serve
from sensorserve.cli.show import printable
from sensorserve.cli.stream import stream
from sensorserve.cli.train import train
from sensorserve.common.logs import show_logs
from sensorserve.errors import SensorserveError

app = typer.Typer(
    help="Serves sensor models on compiled, self-checked kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    serve,
    build,
    check,
    inspect,
    train,
    evaluate,
    predict,
    export,
    compare,
    promote,
    rollback,
    shadow,
    stream,
    report,
):
    app.command()(command)
app.command("import")(import_model)


def main() -> None:
    """Runs the command line, and prints a failure's cause and hint without a traceback."""
    show_logs()
    try:
        app(prog_name="sensorserve")
    except SensorserveError as error:
        sys.exit(printable(f"error: {error.with_hint()}"))
