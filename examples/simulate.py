"""Writes the example files: a simulated boiler, in the form of a historian's export."""

from pathlib import Path

import numpy as np

HEADER = """Simulated data from examples/simulate.py; no real plant was measured
Time,Load,O2,AirTemp,FlueTemp,Humidity,NOX
,%,%,°C,°C,%,mg/m³
"""


def main() -> None:
    random, count = np.random.default_rng(0), 1500
    hours = np.arange(count)

    def wander(size: float) -> np.ndarray:
        return size * np.convolve(random.normal(size=count + 11), np.ones(12), "valid") / 12**0.5

    day = np.sin(2 * np.pi * (hours - 9) / 24)
    load = np.clip(68 + 16 * day + wander(10), 30, 100)
    oxygen = np.clip(6.5 - 0.04 * load + wander(0.7), 1, 8)
    air = 8 + 4 * day + wander(4)
    flue = 105 + 0.7 * load + 2 * oxygen + 0.4 * air + random.normal(0, 1.5, count)
    humidity = np.clip(78 - 1.5 * (air - 8) + wander(8), 25, 100)
    nox = 30 + 90 * (load / 100) ** 3 * np.exp(-(((oxygen - 4) / 2) ** 2)) + 0.6 * air
    nox += -0.15 * (humidity - 78) + random.normal(0, 1.5, count)

    table = np.column_stack([load, oxygen, air, flue, humidity, nox])
    cells = np.char.mod("%.1f", table).astype(object)
    cells[random.random(count) < 0.01, 1] = "Bad Input"
    cells[random.random(count) < 0.01, 4] = "-999"
    times = np.datetime64("2025-01-01T00:00") + hours.astype("timedelta64[h]")
    lines = [
        f"{str(time).replace('T', ' ')},{','.join(row)}\n"
        for time, row in zip(times, cells, strict=True)
    ]
    for name, rows in (("boiler", lines[:1200]), ("boiler-later", lines[1200:])):
        Path(__file__).with_name(f"{name}.csv").write_text(HEADER + "".join(rows), "utf-8")


if __name__ == "__main__":
    main()
