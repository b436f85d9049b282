"""`sensorserve report`, on what real servers have stored."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace as replace_fields

from sensorserve.feedback.journal import VersionFacts
from sensorserve.feedback.observation import Controls, Source
from sensorserve.feedback.storage import tables
from sensorserve.feedback.storage.journal import JournalStore
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.feedback.storage.predictions import PredictionStore
from sensorserve.model.format.file import Model
from sensorserve.registry.folder import add_version
from tests.support.browser import fits_its_width, open_page
from tests.support.commands import command
from tests.support.forked import WITH_SLOW_LISTINGS
from tests.support.models import small_model
from tests.support.observations import FIRST, RECORD
from tests.support.server import Server, eventually

START, ROUTE, READINGS = datetime(2025, 1, 1, tzinfo=UTC), "/models/m", {"a": 10, "b": 10}
YEAR = "--from 2025-01-01 --to 2026-01-01"


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    """Its version 1 has a lab delay of an hour, and the live version 2 has none."""
    folder, model = tmp_path_factory.mktemp("report"), small_model()
    card = replace_fields(model.card, outputs=[replace_fields(model.card.outputs[0], unit="ppm")])
    add_version(folder / "models", "m", Model(model.network, replace_fields(card, lab_delay=3600)))
    add_version(folder / "models", "m", Model(model.network, card))
    with Server(folder) as server:
        yield server


def hour(number):
    return (START + timedelta(hours=number)).isoformat()


def publish(server, asset, hours, **fields):
    shared = {"asset": asset, "period": 3600, "version": "2", "quality": "good"} | fields
    records = [{"time": hour(i), "features": READINGS, "predictions": {"y": i}} for i in hours]
    body = {"records": [record | shared for record in records]}
    server.post(f"{ROUTE}/predictions", json=body).raise_for_status()


def observe(server, asset, number, above=0):
    value = server.predict(READINGS).json()["predictions"][0][0] + above
    body = {
        "asset": asset,
        "id": f"{asset} {number}",
        "time": hour(number),
        "measured": {"y": value},
    }
    return server.post(f"{ROUTE}/observations", json=body).raise_for_status().json()


def control(server, asset, **fields):
    server.client.patch(f"{ROUTE}/correction", json={"asset": asset} | fields).raise_for_status()


def report(folder, flags=""):
    return command(f"report m --database {shlex.quote(str(folder / 'sensorserve.db'))} {flags}")


def of_asset(server, asset):
    return json.loads(report(server.folder, f"--asset {asset} --json"))["assets"][asset]


def test_it_scores_what_was_published_by_that_versions_delay(server):
    publish(server, "pairs", range(5), version="1")
    publish(server, "pairs", range(5, 8))
    publish(server, "pairs", [8], reason="There is no connection.")
    for number in (3, 7, 8):
        observe(server, "pairs", number)
    found = of_asset(server, "pairs")
    y = found["outputs"]["y"]
    assert [(pair["predicted"], pair["version"]) for pair in y["pairs"]] == [(2, "1"), (7, "2")]
    assert y["unscored"][0]["reason"].endswith("not published. There is no connection.")
    assert (y["lab_values"], found["seconds"]["good"], found["seconds"]["bad"]) == (3, 28800, 3600)
    versions = [(v["version"], v["lab_delay"], v["units"]["y"]) for v in found["versions"]]
    assert versions == [("1", 3600, "ppm"), ("2", 0, "ppm")]


def test_it_lists_changes_and_the_last_word_on_refusals(server):
    def omitted():
        y = of_asset(server, "kept")["outputs"]["y"]
        return [[value["id"] for value in y[kind]] for kind in ("refused", "set_aside")]

    publish(server, "kept", range(13))
    for number in range(11):
        observe(server, "kept", number, above=number % 3 / 10)
    receipt = observe(server, "kept", 11, above=900)
    control(server, "kept", frozen=True, limits={"y": 4})
    observe(server, "kept", 12)
    eventually(lambda: omitted() == [["kept 11"], ["kept 12"]], 30)
    control(server, "kept", frozen=False)
    eventually(lambda: omitted() == [["kept 11"], []], 30)
    (refused,) = of_asset(server, "kept")["outputs"]["y"]["refused"]
    assert refused["reason"] == receipt["not_applied"]["y"]
    assert f"{refused['measured']}  2        It is" in report(server.folder, "--asset kept")
    server.client.delete(f"{ROUTE}/observations/kept 11", params={"reason": "<b>typo"})
    assert omitted() == [[], []]
    assert "withdrawn do not count (1)" in report(server.folder, "--asset kept")
    server.post(f"{ROUTE}/observations/restore", json={"id": "kept 11"})
    for fields in ({"reset": hour(1)}, {"reset": hour(2)}, {"undo_reset": True}):
        control(server, "kept", **fields)
    changes = of_asset(server, "kept")["changes"]
    kinds = "limits frozen frozen withdrawn restored reset reset reset"
    assert [change["kind"] for change in changes] == kinds.split()
    undone = "The last reset was undone, so samples from 2025-01-01 02:00:00 on count."
    assert undone in report(server.folder, "--asset kept --time-zone Europe/Berlin")
    # The value before the reset was applied in its time, so only the new one is set aside.
    control(server, "kept", frozen=True)
    observe(server, "kept", 13)
    eventually(lambda: omitted() == [["kept 11"], ["kept 13"]], 30)


def test_a_step_is_an_alarm_until_its_confirmation(server):
    def steps():
        return [a for a in of_asset(server, "step")["alarms"] if a["kind"] == "step"]

    publish(server, "step", range(13))
    for number in range(13):
        observe(server, "step", number, above=number % 3 / 10 - 100 * (number >= 10))
    eventually(steps, 30)
    control(server, "step", confirm_step=True)
    eventually(lambda: steps()[0]["cleared"], 30)
    found = of_asset(server, "step")
    (change,) = found["changes"]
    assert "from 2025-01-01 10:00:00 was confirmed" in change["text"]
    assert found["outputs"]["y"]["refused"] == found["outputs"]["y"]["set_aside"] == []


def test_a_second_worker_repeats_no_alarm_and_its_listings_hold_up_no_lab_value(server):
    def stale():
        return [a for a in of_asset(server, "late")["alarms"] if a["kind"] == "stale"]

    publish(server, "late", range(2))
    observe(server, "late", 0)
    (first,) = eventually(stale, 30)
    slow = *WITH_SLOW_LISTINGS, "serve"
    with Server(server.folder, command=slow) as other, ThreadPoolExecutor() as pool:
        listing = pool.submit(other.get, f"{ROUTE}/predictions?asset=late&every=1h")
        try:
            eventually((server.folder / "listing").exists, 30)
            assert (observe(other, "late", 1)["applied"], listing.done()) == (True, False)
        finally:
            (server.folder / "go").touch()
        assert stale() == [first]
        # It clears now, and is raised again by the clock alone.
        age = datetime.now(UTC) - datetime.fromisoformat(hour(1))
        control(other, "late", stale_after="3650d")
        eventually(lambda: stale()[0]["cleared"], 30)
        control(other, "late", stale_after=f"{age.total_seconds() + 3:.0f}s")
        eventually(lambda: len(stale()) > 1, 30)
    assert [(a["output"], a["version"], a["cleared"]) for a in stale()[1:]] == [("y", "2", None)]


@pytest.fixture(scope="module")
def year(tmp_path_factory):
    """A record a day, but none on days 100 to 109, and expired up to day 275.

    The record of day 99 is still current for the lab value of day 100.
    """
    folder = tmp_path_factory.mktemp("year")
    with closing(ObservationStore(f"sqlite:///{folder}/sensorserve.db")) as store:
        JournalStore(store).add_versions("m", {"1": VersionFacts(0, 600, {"y": "ppm"})})
        for day in range(298):  # As the last release stored them for a model with --average.
            time, source = START + timedelta(day, hours=6), Source(0, 2 * 86400, None)
            sample = replace(FIRST, id=f"<i>{day}", time=time, measured={"y": 60}, source=source)
            store.add("m", sample, 9)
        store.add("m", replace(FIRST, asset="not streamed"), 9)
        good = replace_fields(RECORD, period=86400, quality="good")
        for days, retention in ((range(275), -1), (range(275, 365), 90)):
            records = [
                replace_fields(
                    good, time=START + timedelta(day), predictions={"y": 59 + day % 2 * 2}
                )
                for day in days
                if not 100 <= day < 110
            ]
            PredictionStore(store).add("m", records, 9, retention)
    return folder


def test_a_year_under_90_days_retention_is_scored_whole_and_says_what_it_lacks(year):
    document = json.loads(report(year, f"{YEAR} --json"))
    found, notes = document["assets"]["unit-2"], document["notes"]
    y = found["outputs"]["y"]
    assert (y["rows"], y["lab_values"], y["mae"], y["unit"]) == (289, 298, 1, "ppm")
    assert found["availability"] == 355 / 365
    beginnings = [
        "unit-2: The records of 265d from 2025-01-01 00:00:00 to 2025-10-03 00:00:00 have expired",
        "unit-2: 10d is missing: there are no records (from 2025-04-11 00:00:00 to 2025-04-21",
        "unit-2: 289 of 298 lab values of y",
        "Assets with lab values but no records are left out (1): not streamed.",
        "The journal begins at",
    ]
    assert [note[: len(text)] for note, text in zip(notes, beginnings, strict=True)] == beginnings
    printed = report(year, YEAR).splitlines()
    assert (printed[:5], "97.3%" in printed[7], "289 of 298" in printed[10]) == (notes, True, True)


@pytest.mark.full
def test_a_years_html_has_every_pair_and_fits_a_phone_and_a4(year):
    notes = json.loads(report(year, f"{YEAR} --json --out {year}/year.html"))["notes"]
    with open_page((year / "year.html").as_uri(), width=380) as page:
        assert page.locator("h1 + .warning p").all_inner_texts() == notes
        assert (page.locator(".pairs tbody tr").count(), page.locator("i").count()) == (289, 0)
        assert fits_its_width(page)
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 680, "height": 900})  # An A4 page, less its margins.
        assert (fits_its_width(page), page.get_by_text("Approved by").is_visible()) == (True, True)


def test_time_before_the_first_record_counts_if_it_has_lab_values(tmp_path, monkeypatch):
    """The last release deleted the records of these 9 days, and left no totals."""
    with closing(ObservationStore(f"sqlite:///{tmp_path}/sensorserve.db")) as store:
        for day in range(10):
            store.add("m", replace(FIRST, id=str(day), time=START + timedelta(day)), 9)
        last = replace_fields(RECORD, time=START + timedelta(9), period=86400)
        PredictionStore(store).add("m", [last], 9, 90)
        store.control("m", "unit-2", lambda *_: Controls({"y": 3}), 9)
        with store.connect() as connection:  # Nor did it keep a journal.
            connection.execute(tables.changes.delete())
    monkeypatch.setenv("SENSORSERVE_TIME_ZONE", "Europe/Berlin")
    printed = report(tmp_path, "--from 2025-01-01T01:00 --to 2025-01-11T01:00")
    assert printed.startswith(
        "unit-2: 9d from 2025-01-01 01:00:00 to 2025-01-10 01:00:00 is missing"
    )
    assert [text for text in ("1 of 10", "10.0%", "(Europe/Berlin)") if text not in printed] == []
    assert "limit on y's correction was set to 3. That is older than the journal" in printed
    assert report(tmp_path, "--to 2025-01-11T01:00") == printed
    assert "0 of 4 lab values" in report(tmp_path, "--to 2025-01-05")
    assert "  50.0%" in report(tmp_path, "--from 2025-01-09T13:00 --to 2025-01-10T13:00")
    assert report(tmp_path, "--to 2999-01-01").startswith("The period is not over")
