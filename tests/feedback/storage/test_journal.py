"""The journal's store, on SQLite and PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from sensorserve.feedback.journal import Findings, Refusal, VersionFacts, facts_at
from sensorserve.feedback.observation import ConflictError, Controls, Selection
from sensorserve.feedback.storage.journal import JournalStore
from sensorserve.feedback.storage.observations import ObservationStore
from tests.support.observations import FIRST, TIME

KEY, FAR = ("m", "unit-2"), Refusal(True, "It is far off.")


@pytest.fixture
def store(url):
    with closing(ObservationStore(url)) as store:
        store.add("m", FIRST, 1)
        yield store


def test_workers_enter_an_alarm_once_and_one_that_is_behind_changes_nothing(store):
    journal, raised = JournalStore(store), Findings("1", {("sensors", ""): "a\0b moved."})
    store.add("m", replace(FIRST, id="second"), 1)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: journal.update(*KEY, raised, 2), range(4)))
    assert journal.agrees(*KEY, Findings("2", {("sensors", ""): "In other words."}))
    assert not journal.update(*KEY, Findings("1"), 1)
    assert journal.alarmed_assets("m") == {"unit-2"}
    journal.update(*KEY, Findings("1"), 2)
    journal.update(*KEY, raised, 2)
    first, second = journal.alarms(*KEY)
    assert (first.raised < first.cleared < second.raised, second.cleared) == (True, None)
    assert (first.output, store.revision()) == (None, 2)


def test_a_refusal_has_the_last_word_of_a_replay_that_judged_it(store):
    def after(refused, **fields):
        journal.update(*KEY, Findings("1", {}, {"y": refused}, **fields), 9)
        return {key: of["1"] for key, of in journal.refusals(Selection(*KEY)).items()}

    journal, frozen = JournalStore(store), Refusal(False, "It is frozen.")
    assert after({FIRST.id: frozen}) == after({}, frozen_revision=0) == {(1, "y"): frozen}
    assert after({FIRST.id: FAR}) == after({}, oldest={"y": TIME + timedelta(1)}) == {(1, "y"): FAR}
    assert after({}) == after({FIRST.id: FAR}, oldest={"y": TIME + timedelta(1)}) == {}
    after({FIRST.id: FAR})
    store.withdraw("m", FIRST.id)
    store.add("m", FIRST, 1)  # Its id is used again.
    assert after({}) == {(1, "y"): FAR}


def test_a_change_of_controls_is_entered_with_it_or_not_at_all(store):
    def refuse(*_):
        raise ConflictError

    for _ in range(2):
        store.control(*KEY, lambda *_: Controls({"y": 1}), 1)
    with pytest.raises(ConflictError):
        store.control(*KEY, refuse, 1)
    (change,) = JournalStore(store).changes(*KEY)
    assert (change.old, change.new) == (Controls(), Controls({"y": 1}))


def test_a_versions_number_may_come_to_mean_another(store):
    journal, old, new = JournalStore(store), VersionFacts(60, 0, {}), VersionFacts(0, 0, {})
    for facts in (old, old, new):
        journal.add_versions("m", {"1": facts})
    history = journal.versions("m")
    (_, _), (since, _) = history["1"]
    assert [facts_at(history, "1", time) for time in (TIME, since)] == [old, new]
