"""Puts the kernel sources, the shipped model and any prebuilt libraries inside the wheel."""

import os
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # An editable install reads them from the checkout.
            return
        include = build_data["force_include"]
        for path in ("csrc", "models/turbine/1.safetensors"):
            include[path] = f"sensorserve/bundled/{path}"
        if prebuilt := os.environ.get("SENSORSERVE_WHEEL_PREBUILT"):
            include[prebuilt] = "sensorserve/bundled/prebuilt"
            # The libraries use no Python API, so one wheel serves every Python version.
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
            build_data["pure_python"] = False
