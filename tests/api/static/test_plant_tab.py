"""The status page's first tab, in Chromium."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.browser import fits_its_width, open_page
from tests.support.server import Server, eventually
from tests.support.unit import record, simulate, write_models


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    with Server(write_models(tmp_path_factory.mktemp("page"))) as server:
        now, (readings, truth) = datetime.now(UTC), simulate(60)
        records = [
            record("a", now - timedelta(minutes=20 * i), row, y) | {"period": 1200}
            for i, (row, y) in enumerate(zip(readings.tolist(), truth[:, 0].tolist(), strict=True))
        ]
        others = [record(f"b{i:02}", now) | {"period": 1200} for i in range(30)]
        server.post(
            "/models/unit/predictions", json={"records": records + others}
        ).raise_for_status()
        server.now = truth[0, 0]
        yield server


@pytest.fixture(scope="module")
def page(server):
    with open_page(f"{server.url}/") as page:
        page.on("dialog", lambda dialog: dialog.accept("wrong bottle"))
        page.locator("#trends polygon").first.wait_for()
        yield page


def test_digits_suit_the_interval_and_it_fits_any_width(page):
    assert "z 101,340.0 101,338.4 to 101,341.6" in page.inner_text("#assets")
    for width in (360, 1200):
        page.set_viewport_size({"width": width, "height": 900})
        assert fits_its_width(page)


def test_a_lab_value_from_the_form_is_applied_plotted_and_withdrawn(server, page):
    page.get_by_role("button", name="a", exact=True).click()
    assert "none applied" in page.locator("#assets tr").nth(1).inner_text()
    page.locator("#lab").get_by_label("y", exact=True).fill(f"{server.now:.1f}")
    page.get_by_role("button", name="Add").click()
    page.get_by_text("Stored and applied.").wait_for()
    page.locator("#trends circle.lab").wait_for()
    page.get_by_text("no alarm for y").wait_for()
    assert "none applied" in page.locator("#drift tr").nth(2).inner_text()  # z has no lab value.
    for action in ("Freeze", "Unfreeze", "Withdraw"):
        page.get_by_role("button", name=action, exact=True).click()
    page.get_by_text("Withdrawn.").wait_for()
    (kept,) = server.get("/models/unit/observations?withdrawn=true").json()["observations"]
    assert kept["withdrawn"]["reason"] == "wrong bottle"


def test_it_keeps_the_users_place(server, page):
    table = page.locator("#assets .scroll")
    table.evaluate(
        "t => { t.scrollTop = 200; getSelection().selectAllChildren(t.querySelector('strong')) }"
    )
    selected = page.evaluate("getSelection().toString()")
    newer = record("b29", datetime.now(UTC), y=88.8) | {"period": 1200}
    server.post("/models/unit/predictions", json={"records": [newer]})
    page.locator("#assets").get_by_text("88.8").wait_for()
    assert (
        table.evaluate("table => table.scrollTop"),
        page.evaluate("getSelection().toString()"),
    ) == (200, selected)
    assert selected
    assert "Peak 0" not in page.text_content("#traffic-chart")


def test_every_alarm_on_every_model_shows(server, page):
    now, route = datetime.now(UTC), "/models/lagged"
    faulty = {"quality": "uncertain", "flags": [{"input": "air", "code": "frozen"}]}
    records = [record("silent", now - timedelta(hours=1), y=12.3), record("faulty", now) | faulty]
    server.post(f"{route}/predictions", json={"records": records})
    (*history, features), truth = simulate(4)[0].tolist(), simulate(4)[1][3, 0]
    old = {"features": features, "history": history, "measured": {"y": truth}, "time": "2020-01-01"}
    server.post(f"{route}/observations", json=old)
    page.get_by_role("status").get_by_text("3 alarms").wait_for()
    for words in (
        "silent: no prediction since",
        "faulty: air is frozen",
        "default: y: The last applied",
    ):
        assert f"lagged, {words}" in page.inner_text("#alarms")
    assert "12.3" not in page.inner_text("#assets")  # An old value is not shown as a current one.


@pytest.mark.full
def test_a_hung_service_is_not_ok(server, page):
    server.process.send_signal(signal.SIGSTOP)
    try:
        page.get_by_role("status").get_by_text("unreachable").wait_for()
        assert "What follows is from" in page.inner_text("#reason")
        assert page.locator("main.old").count() == 1
    finally:
        server.process.send_signal(signal.SIGCONT)
    page.locator("main:not(.old)").wait_for()


def test_an_unreadable_database_is_not_an_empty_one(server, page):
    database, aside = server.folder / "sensorserve.db", server.folder / "aside.db"
    database.rename(aside)
    try:
        page.locator("#alarms").get_by_text("unit: its prediction log cannot be read").wait_for()
        eventually(lambda: "None yet" not in page.inner_text("[data-tab=plant]"))
        assert "no alarm" not in page.inner_text("[data-tab=plant]")
    finally:
        aside.rename(database)
