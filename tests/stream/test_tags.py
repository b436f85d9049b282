"""Which readings are fresh, and which lab values are new."""

import math
import time

from sensorserve.stream.reading import Reading
from tests.support.plant import tags_of


def test_only_a_reading_of_known_and_recent_age_is_fresh(small_plant):
    tags, now = tags_of(small_plant), time.time()
    for topic in ("u/a", "u/b"):
        tags.update(topic, Reading(1, None, is_replayed=True))
    assert (math.isnan(tags.value("u/a", now - 60)), tags.value("u/b", now + 9e9)) == (True, 1)
    tags.update("u/a", Reading(2, now - 10))
    assert (tags.value("u/a", now - 60), math.isnan(tags.value("u/a", now - 5))) == (2, True)
    tags.update("u/b", Reading(2, now))
    tags.update("u/b", Reading(3, now - 30))  # Its clock was set back.
    assert tags.value("u/b", now) == 3
    tags.update("u/a", Reading(4, now + 3600))
    assert math.isnan(tags.value("u/a", now - 60))
    tags.update("u/a", Reading(5, now + 60))
    since = time.time() + 1e-6
    time.sleep(0.01)
    tags.update("u/a", Reading(5, now + 60))
    assert math.isnan(tags.value("u/a", since))


def test_a_held_result_is_one_lab_value(small_plant):
    tags = tags_of(small_plant, (labs := []).append)
    for value, is_replayed in [
        (1, True),
        (1, False),
        (2, False),
        (2, False),
        (0, True),
        (2, False),
    ]:
        tags.update("u/lab", Reading(value, None, is_replayed))
    for when in (1000, 1300, 1700, 9000):
        tags.update("u/lab", Reading(3, when, has_sample_time=True))
    assert [(lab.value, lab.may_be_repeat) for lab in labs] == [(2, True), (3, False), (3, False)]


def test_a_models_steady_input_never_goes_stale(small_plant):
    tags, later = tags_of(small_plant), time.time() + 9e9
    tags.update("u/a", Reading(1, None))
    tags.hold({"a"})
    assert tags.value("u/a", later) == 1
    tags.hold(())
    assert math.isnan(tags.value("u/a", later))
