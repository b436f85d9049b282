"""`sensorserve promote`, `rollback` and `shadow`, and the last step of `train` and `import`."""

import logging
import re
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sensorserve.cli.options import ModelName, Models
from sensorserve.cli.show import printable

log = logging.getLogger(__name__)

Stage = Annotated[bool, Option("--stage", help="Add it as a candidate, which does not go live.")]


def promote(
    name: ModelName,
    version: Annotated[int, Argument(min=1, help="The version.")],
    models: Models = Path("models"),
    force: Annotated[
        bool, Option("--force", help="Even if its columns, units, history or sentinels differ.")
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


def announce(path: Path, *, is_candidate: bool) -> list[str]:
    """Prints that a version was written and, if it does not go live, why and how to promote it.

    Returns those lines on why and how, for the report.
    """
    from sensorserve.model.format.file import read_card
    from sensorserve.registry.open import versions_held_back
    from sensorserve.registry.promotion import why_force_is_needed

    models, name, version = path.parents[1], path.parent.name, int(path.stem)
    print(f"Wrote {path}", flush=True)
    if not is_candidate and version not in versions_held_back(models, name):
        return []
    failures, why = read_card(path).failed_checks, why_force_is_needed(models, name, version)
    words = ["sensorserve", "promote", name, path.stem, *["--force"] * bool(why)]
    command = shlex.join(words + ["--models", str(models)] * (models != Path("models")))
    state = "failed its checks, so it stays" if failures else "is"
    lines = [
        f"Version {version} {state} a candidate: it is not live, and is served only by its number.",
        *failures,
        *([why] if why else []),
        f"To make it live{' anyway' * bool(failures)}, run `{command}`.",
    ]
    log.log(logging.WARNING if failures or why else logging.INFO, "%s", printable("\n".join(lines)))
    return lines
