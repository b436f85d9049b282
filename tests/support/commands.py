"""Runs the command line in the test's own process."""

import csv
import io
import shlex

from typer.testing import CliRunner

from sensorserve.cli import app


def command(words, *, fails=False):
    """Returns what it prints. With `fails`, that is its usage error; other errors are raised."""
    result = CliRunner().invoke(app, shlex.split(words), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return " ".join(result.output.replace("│", "").split()) if fails else result.stdout


def printed_rows(words):
    return list(csv.DictReader(io.StringIO(command(words))))
