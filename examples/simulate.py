"""Writes the example files: a simulated boiler and kiln, in the forms of historians' exports."""

import gzip
from functools import partial
from pathlib import Path

import numpy as np

TITLE = "Simulated data from examples/simulate.py; no real plant was measured"
HEADER = f"""{TITLE}
Time,Load,O2,AirTemp,FlueTemp,Humidity,NOX
,%,%,°C,°C,%,mg/m³
"""


def smooth_noise(random: np.random.Generator, count: int, width: int, size: float) -> np.ndarray:
    """Returns a moving average of white noise over `width` rows, with standard deviation `size`."""
    noise = random.normal(size=count + width - 1)
    return size * np.convolve(noise, np.ones(width), "valid") / width**0.5


def write_boiler() -> None:
    """Writes 1,500 hourly rows with some bad readings: 1,200 to train on, and 300 later ones."""
    random, count = np.random.default_rng(0), 1500
    hours, wander = np.arange(count), partial(smooth_noise, random, count, 12)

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


def write_kiln() -> None:
    """Writes five days of minute readings, one row a reading, and the lab's hourly free lime.

    A sample reaches the lab 20 minutes after it was burnt, and mixes 10 minutes of clinker.
    """
    random, count = np.random.default_rng(0), 5 * 1440
    minutes = np.arange(count)
    times = np.datetime64("2025-03-17T00:00") + minutes.astype("timedelta64[m]")
    wander = partial(smooth_noise, random, count, 30)

    # The plant stops on the third morning. For four of those hours the historian is off too.
    stopped, silent = (minutes >= 3240) & (minutes < 3720), (minutes >= 3360) & (minutes < 3600)
    tags = {
        "Feed": ("t/h", np.where(stopped, 0, 120 + wander(6))),
        "Fuel": ("t/h", np.where(stopped, 0, 11 + wander(0.5))),
        "Temp": ("°C", np.where(stopped, 600, 1430) + wander(25)),
        "O2": ("%", np.where(stopped, 20, 2.5) + wander(0.4)),
    }
    feed, fuel, temperature, _ = (values for _, values in tags.values())
    lines = [f"{TITLE}\nTag,Time,Value,Unit,Quality\n"]
    for tag, (unit, values) in tags.items():
        for time, value in zip(times[~silent], values[~silent], strict=True):
            value, quality = (0, "Bad") if random.random() < 0.003 else (value, "Good")
            lines.append(f"{tag},{str(time).replace('T', ' ')},{value:.1f},{unit},{quality}\n")
    export = gzip.compress("".join(lines).encode(), mtime=0)
    Path(__file__).with_name("kiln.csv.gz").write_bytes(export)

    lime = 1.5 + 0.03 * (feed - 120) - 0.3 * (fuel - 11) - 0.012 * (temperature - 1430)
    lines = [f'"{TITLE}"\nReceived;FreeLime [%]\n']
    for minute in np.arange(60, count, 60) + random.integers(-8, 8, count // 60 - 1):
        burnt = slice(minute - 29, minute - 19)
        result = random.uniform(4, 9) if stopped[burnt].any() else lime[burnt].mean()
        result = f"{result + random.normal(0, 0.03):.2f}".replace(".", ",")
        lines.append(f"{times[minute].item():%d.%m.%Y %H:%M};{result}\n")
    Path(__file__).with_name("kiln-lab.csv").write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    write_boiler()
    write_kiln()
