"""Locates the files that ship with the package: inside it in a wheel, by `app/` in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_BUNDLED = _PACKAGE / "bundled"
_ROOT = _BUNDLED if _BUNDLED.is_dir() else _PACKAGE.parents[1]

CSRC = _ROOT / "csrc"
MODELS = _ROOT / "models"
PREBUILT = _BUNDLED / "prebuilt"
