"""`sensorserve stream`: connects a plant to a running service."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sensorserve.cli.show import printable


def stream(
    plant: Annotated[Path, Argument(metavar="PLANT.toml", help="The assets and their tags.")],
    check: Annotated[
        bool, Option("--check", help="Try the file, the service and the plant, and write nothing.")
    ] = False,
    adopt_spool: Annotated[
        bool,
        Option("--adopt-spool", help="Send what waits in the spool, though url or model changed."),
    ] = False,
) -> None:
    """Take readings over MQTT or OPC UA, and publish and record the service's predictions."""
    import uvloop

    from sensorserve.stream.plant import read_plant
    from sensorserve.stream.run import Stream
    from sensorserve.stream.spool.file import Spool
    from sensorserve.stream.spool.setup import check_spool, open_spool, spool_path

    settings = read_plant(plant)
    path = spool_path(plant, settings)
    if check:
        check_spool(path, settings, adopt=adopt_spool)
    with closing(Spool(None) if check else open_spool(path, settings, adopt=adopt_spool)) as spool:
        plant_stream = Stream(settings, spool)
        if check:
            print(printable(uvloop.run(plant_stream.check())))
        else:
            uvloop.run(plant_stream.run())
