"""`sensorserve stream`: connects a plant to a running service."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sensorserve.cli.show import printable


def stream(
    plant: Annotated[Path, Argument(metavar="PLANT.toml", help="The assets and their tags.")],
    check: Annotated[
        bool, Option("--check", help="Try the file, the service and the plant, and write nothing.")
    ] = False,
) -> None:
    """Take readings over MQTT or OPC UA, and publish and record the service's predictions."""
    import uvloop

    from sensorserve.stream.plant import read_plant
    from sensorserve.stream.run import Stream

    plant_stream = Stream(read_plant(plant))
    if check:
        print(printable(uvloop.run(plant_stream.check())))
    else:
        uvloop.run(plant_stream.run())
