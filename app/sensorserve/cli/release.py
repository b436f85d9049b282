"""`sensorserve promote`, `rollback` and `shadow`, and the last step of `train` and `import`."""

import logging
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sensorserve.cli.options import ModelName, Models

log = logging.getLogger(__name__)

Stage = Annotated[bool, Option("--stage", help="Add it as a candidate, which does not go live.")]


def promote(
    name: ModelName,
    version: Annotated[int, Argument(min=1, help="The version.")],
    models: Models = Path("models"),
    force: Annotated[
        bool, Option("--force", help="Even if its columns, units or history differ.")
    ] = False,
) -> None:
    """Check a version, and make it live. From then on, new versions are candidates."""
    from sensorserve.registry import promotion

    promotion.promote(models, name, version, force=force)
    print(f"{name} version {version} is live.")


def rollback(name: ModelName, models: Models = Path("models")) -> None:
    """Return to the version that was live before this one."""
    from sensorserve.registry.promotion import roll_back

    release = roll_back(models, name)
    print(f"{name} version {release.live} is live, in place of {release.log[-1].previous}.")


def shadow(
    name: ModelName,
    version: Annotated[str, Argument(metavar="VERSION|off", help="The candidate.")],
    models: Models = Path("models"),
) -> None:
    """Score a candidate on live traffic. GET /models/NAME shows how far it disagrees."""
    if not re.fullmatch("off|[0-9]{1,18}", version):
        raise BadParameter("give a version number, or off", param_hint="VERSION")

    from sensorserve.registry.promotion import set_shadow

    release = set_shadow(models, name, None if version == "off" else int(version))
    if release and release.shadow:
        print(f"{name} version {release.shadow} shadows version {release.live}.")
    else:
        print(f"{name} has no shadow.")


def announce(path: Path, *, is_candidate: bool) -> bool:
    """Says that a version was written, and if it will not go live. Returns whether it will."""
    from sensorserve.registry.open import versions_held_back

    models, name = path.parents[1], path.parent.name
    print(f"Wrote {path}", flush=True)
    command = f"sensorserve promote {name} {path.stem}"
    if is_candidate:
        log.info("It is a candidate, served only by its number until you run `%s`.", command)
        return False
    if why := versions_held_back(models, name).get(int(path.stem)):
        log.warning(
            "%s So the service will offer it only by its version number. To switch to it, run "
            "`%s --force`.",
            *(why, command),
        )
    return not why
