"""A simulated plant of two boilers, which publishes readings and lab values over MQTT.

It runs far faster than a real one. The second boiler's NOx creeps up. Every four minutes its flue
thermometer sticks for a while, and then the boiler stops.
"""

import json
import math
import random
import sys
import time
from datetime import UTC, datetime

import paho.mqtt.client as paho

CYCLE_SECONDS, LAB_SECONDS = 240, 15
TAGS = "Load", "O2", "AirTemp", "FlueTemp", "Humidity"


class Boiler:
    """One simulated boiler. With `has_faults` it drifts, sticks and stops."""

    def __init__(self, name: str, has_faults: bool) -> None:
        self.name, self._has_faults, self._random = name, has_faults, random.Random(name)
        self._random_walks, self._flue = [0.0] * 4, 160.0

    def step(self, second: int) -> tuple[dict[str, float], float]:
        """Returns the readings, and the true NOx."""
        noise, phase = self._random.gauss, second % CYCLE_SECONDS if self._has_faults else 0
        self._random_walks = [0.9 * walk + noise(0, 0.3) for walk in self._random_walks]
        a, b, c, d = self._random_walks
        load = 68 + 10 * math.sin(second / 20) + 6 * a
        oxygen, air = 6.5 - 0.04 * load + 0.5 * b, 8 + 3 * c
        humidity = 78 - 1.5 * (air - 8) + 5 * d
        if not 30 <= phase < 90:
            self._flue = 105 + 0.7 * load + 2 * oxygen + 0.4 * air + noise(0, 1.5)
        nox = 30 + 90 * (load / 100) ** 3 * math.exp(-(((oxygen - 4) / 2) ** 2)) + 0.6 * air
        nox += -0.15 * (humidity - 78) + min(6, second / 20) * self._has_faults + noise(0, 1.5)
        values = 0 if phase >= 210 else load, oxygen, air, self._flue, humidity
        return dict(zip(TAGS, values, strict=True)), nox


def main(host: str = "127.0.0.1", port: str = "1883") -> None:
    """Publishes readings each second, and each lab value three seconds after its sample."""
    boilers = Boiler("boiler-1", has_faults=False), Boiler("boiler-2", has_faults=True)
    pending_lab_values: dict[str, str] = {}
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.connect(host, int(port))
    client.loop_start()
    for second in range(sys.maxsize):
        time.sleep(1 - (time.time() + 0.2) % 1)  # Just before the stream's tick.
        for boiler in boilers:
            readings, nox = boiler.step(second)
            for tag, value in readings.items():
                client.publish(f"plant/{boiler.name}/{tag}", round(value, 1))
            topic = f"plant/{boiler.name}/NOX/lab"
            if second % LAB_SECONDS == 5:
                sampled = datetime.fromtimestamp(time.time() + 0.5, UTC).isoformat()
                lab_value = {"value": round(nox, 1), "time": sampled}
                pending_lab_values[topic] = json.dumps(lab_value)
            elif second % LAB_SECONDS == 8:
                client.publish(topic, pending_lab_values.pop(topic), qos=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
