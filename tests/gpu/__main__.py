"""`make test-gpu`: runs the parts, and keeps one report of them."""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import torch

from tests.gpu.parts import PARTS, run_part, verdict
from tests.support.needs import ROOT


def sources():
    """A digest of the code, so that no report joins the parts of two versions."""
    folders = "app", "csrc", "tests", "benchmarks"
    files = sorted(path for folder in folders for path in (ROOT / folder).rglob("*.*"))
    kept = (path for path in files if path.is_file() and "__pycache__" not in path.parts)
    return hashlib.sha256(b"".join(path.read_bytes() for path in kept)).hexdigest()[:16]


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.json")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. The parts are {', '.join(PARTS)}.")
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. DEVICE=cpu rehearses without one.")
    gpu = torch.cuda.get_device_name() if options.device == "cuda" else None
    subject = {"gpu": gpu, "torch": str(torch.__version__), "sources": sources()}
    parts = {name: {"status": "not run"} for name in PARTS}
    if options.parts and options.report.exists():
        earlier = json.loads(options.report.read_text())
        parts |= earlier["parts"] if subject.items() <= earlier.items() else {}
    options.report.parent.mkdir(parents=True, exist_ok=True)
    chosen = options.parts or list(PARTS)
    for name in chosen:
        parts[name] = run_part(PARTS[name], options.device)
        report = {"status": verdict(parts, gpu), **subject, "parts": parts}
        options.report.write_text(json.dumps(report, indent=2))
    for name, part in parts.items():
        print(f"{name:14}{part['status']:9}{part.get('seconds', '')}")
    print(f"{report['status']}: {options.report}")
    sys.exit(any(parts[name]["status"] != "passed" for name in chosen))


main()
