"""`python -m sensorserve`."""

from sensorserve.cli import main

main()
