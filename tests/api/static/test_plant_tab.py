"""The status page in Chromium, on a plant with a key. Each test has assets of its own."""

import signal
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from sensorserve.feedback.observation import Observation
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.model.format.file import Model
from sensorserve.registry.folder import add_version
from sensorserve.registry.promotion import publish, set_shadow
from tests.support.browser import answer_dialog, fits_its_width, open_page, plotted, poll
from tests.support.server import KEY, Server, eventually
from tests.support.unit import INPUTS, USUAL, record, simulate, trained, write_models

HOUR, ODD = timedelta(hours=1), "<b>a & b</b> #1?"
# The hours before now at which the asset `month` has a peak, no records, and a stop.
PEAK, GAP, STOP = range(300, 303), range(400, 448), range(500, 548)


def month_of_records(now):
    for i in range(30 * 48):
        hour, time = i // 2, now - i * HOUR / 2
        made = record("month", time, y=160 if hour in PEAK else 70) | {"period": 1800}
        if hour in STOP:
            yield made | {"predictions": {}, "quality": "bad", "running": False}
        elif hour not in GAP:
            yield made | {"quality": "uncertain" if i == 2 * PEAK[1] else "good"}


def stage_a_shadow_that_is_20_off(models):
    good, (y, z) = trained(), trained().card.outputs
    add_version(models, "shadowed", good)
    off = replace(good.card, outputs=[replace(y, mean=y.mean + 20), z])
    publish(models, "shadowed", Model(good.network, off), stage=True)
    set_shadow(models, "shadowed", 2)


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder, now = write_models(tmp_path_factory.mktemp("page")), datetime.now(UTC)
    stage_a_shadow_that_is_20_off(folder / "models")
    with closing(ObservationStore(f"sqlite:///{folder}/sensorserve.db")) as store:
        for i in range(360):  # In pairs with one time, as replicates are.
            readings, measured = dict(zip(INPUTS, USUAL, strict=True)), {"y": 69 + i / 200}
            time = now - (1 + i // 2) * 3 * HOUR
            store.add("unit", Observation(str(i), "month", time, readings, measured, {}), 1)
    with Server(folder, env={"SENSORSERVE_API_KEY": KEY}, key=KEY) as server:
        server.now = now
        streamed = [record(name, now) for name in (ODD, *(f"unit-{i}" for i in range(1, 69)))]
        log(server, *month_of_records(now), *(made | {"period": 1200} for made in streamed))
        yield server


@pytest.fixture(scope="module")
def browser_page(server):
    with open_page(f"{server.url}/", timezone_id="Europe/Berlin", locale="en-GB") as page:
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Connect").click()
        page.locator("#assets table").wait_for()
        yield page


@pytest.fixture
def visit(browser_page):
    """Goes to an asset as Back would, which is quicker than loading the page again."""

    def open_asset(asset, query=""):
        go = "to => { history.pushState(null, '', to); dispatchEvent(new Event('popstate')) }"
        browser_page.evaluate(go, f"?model=unit&asset={asset}{query}")
        browser_page.evaluate("dispatchEvent(new Event('hashchange'))")
        browser_page.get_by_label("Search").fill("")
        poll(browser_page)
        browser_page.locator("#trends[aria-busy=false]").wait_for()
        return browser_page

    yield open_asset
    browser_page.unroute_all(behavior="ignoreErrors")


def log(server, *records, model="unit"):
    server.post(f"/models/{model}/predictions", json={"records": records}).raise_for_status()


def add(server, asset, y, time, readings=USUAL, model="unit"):
    body = {"asset": asset, "features": readings, "measured": {"y": y}, "time": time.isoformat()}
    server.post(f"/models/{model}/observations", json=body).raise_for_status()


def stored(server, asset, withdrawn=False):
    query = {"asset": asset, "withdrawn": withdrawn, "limit": 1000}
    return server.get("/models/unit/observations", params=query).json()["observations"]


def drift(server, asset):
    return server.get("/models/unit/drift", params={"asset": asset}).json()["assets"][asset]


def control(server, asset, **change):
    server.client.patch(
        "/models/unit/correction", json={"asset": asset, **change}
    ).raise_for_status()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def submit(page, y):
    page.locator("#lab").get_by_label("y", exact=True).fill(str(y))
    page.locator("#lab-add").click()


def test_digits_suit_the_interval_and_it_fits_any_width(visit):
    page = visit("month")
    page.locator("#assets").get_by_text("z 101,340.0 101,338.4 to 101,341.6").first.wait_for()
    for width in (360, 1200):
        page.set_viewport_size({"width": width, "height": 900})
        assert fits_its_width(page)


def test_withdraw_takes_the_value_that_has_the_focus_and_restore_brings_it_back(server, visit):
    add(server, "focus", 70.25, datetime(2026, 7, 1, 10, tzinfo=UTC))
    page = visit("focus")
    button(page, "Withdraw").focus()
    add(server, "focus", 70.75, server.now)
    poll(page)
    page.locator("#lab-values").get_by_text("y 70.75").wait_for()
    question = answer_dialog(page, lambda: page.keyboard.press("Enter"), "wrong bottle")
    assert "Withdraw y 70.25 for focus (unit), sampled 1 Jul 2026, 12:00:00 CEST?" in question
    page.get_by_text("Withdrawn: y 70.25 for focus").wait_for()
    (gone,) = stored(server, "focus", withdrawn=True)
    assert (gone["measured"], gone["withdrawn"]["reason"]) == ({"y": 70.25}, "wrong bottle")

    page.reload()
    page.get_by_label("Which lab values").select_option("Withdrawn values")
    assert "y 70.25" in answer_dialog(page, button(page, "Restore").click)
    page.get_by_text("Restored: y 70.25 for focus").wait_for()
    assert [value["measured"]["y"] for value in stored(server, "focus")] == [70.75, 70.25]


def test_a_refresh_turns_no_control_into_another(server, visit):
    add(server, "held", 70, server.now)
    page = visit("held")
    button(page, "Freeze").focus()
    control(server, "held", frozen=True)
    poll(page)
    button(page, "Unfreeze").wait_for()
    assert page.evaluate("document.activeElement.tagName") == "BODY"

    page.locator("#assets").get_by_role("link", name="unit-7", exact=True).focus()
    add(server, "a-first", 70, server.now)
    poll(page)
    page.get_by_role("link", name="a-first").wait_for()
    page.keyboard.press("Enter")
    assert page.inner_text("#asset-name") == "unit-7 unit"


def test_the_chosen_asset_outlives_a_reload_and_is_named(server, visit):
    page = visit("unit-1")
    page.locator("#assets").get_by_role("link", name=ODD).click()
    page.reload()
    button(page, f"Add to {ODD}").wait_for()
    submit(page, 70.5)
    page.get_by_text(f"Stored and applied: y 70.5 for {ODD} (unit), sampled").wait_for()
    assert (len(stored(server, ODD)), stored(server, "unit-1")) == (1, [])
    page.locator("#trends").get_by_text("1 lab value in").wait_for()
    page.go_back()
    button(page, "Add to unit-1").wait_for()
    page.goto(f"{server.url}/?model=gone&asset=unit-1")
    page.get_by_text("The address names no model that is served").wait_for()
    assert page.locator("#lab").is_hidden()


def test_a_new_asset_takes_its_readings_and_a_time_that_came_twice(server, visit):
    page = visit("unit-1")
    page.get_by_text("New asset").click()
    page.get_by_label("Of the model").select_option("unit")
    page.get_by_label("Name", exact=True).fill("fresh")
    button(page, "Open").click()
    page.get_by_text("Nothing is stored for this asset").wait_for()
    assert "Times are in Europe/Berlin" in page.inner_text("header")
    for name, reading in zip(INPUTS, USUAL, strict=True):
        page.locator("#lab").get_by_label(name, exact=True).fill(str(reading))
    page.get_by_label("Sampled at").fill("2025-03-30T02:30")
    assert "no such time" in page.get_by_label("Sampled at").evaluate("e => e.validationMessage")
    page.get_by_label("Sampled at").fill("2025-10-26T02:30")
    page.get_by_label("came twice").select_option("26 Oct 2025, 02:30:00 CET")
    submit(page, 70)
    page.get_by_text("Stored and applied: y 70 for fresh").wait_for()
    (value,) = stored(server, "fresh")
    assert (value["time"], [*value["features"].values()]) == ("2025-10-26T01:30:00Z", USUAL)


def test_a_time_with_no_record_asks_for_the_readings(visit):
    page = visit("unit-3")
    assert page.locator("#lab-readings").is_hidden()
    page.get_by_label("Sampled at").fill("2025-01-01T08:00")
    submit(page, 70)
    page.get_by_text("no readings are logged for 1 Jan 2025, 08:00:00 CET").wait_for()
    assert page.locator("#lab-readings").is_visible()


def test_an_old_lab_value_is_reached_by_paging_or_by_its_date(server, visit):
    for day in range(1, 13):
        add(server, "paged", 70 + day / 100, datetime(2025, 1, day, 12, tzinfo=UTC))
    page = visit("paged")
    button(page, "Older").click()
    oldest = page.locator("#lab-values tr", has_text="y 70.01")
    answer_dialog(page, oldest.get_by_role("button").click)
    oldest.wait_for(state="detached")
    assert [value["measured"] for value in stored(server, "paged", True)] == [{"y": 70.01}]
    page.get_by_label("up to").fill("2025-01-03")
    page.locator("#lab-values").get_by_text("y 70.03").wait_for()
    assert page.locator("#lab-values").get_by_role("button").count() == 2


BLUE_AND_AMBER_AT = """({ plot }, [time, value]) => {
  const [x, y] = [plot.valToPos(time, "x", true), plot.valToPos(value, "y", true)];
  const { data } = plot.ctx.getImageData(x - 4, y - 3, 8, 6);
  const pixels = Array.from({ length: 48 }, (_, i) => data.slice(4 * i, 4 * i + 4));
  const isBlue = ([r, , b, opacity]) => opacity > 128 && b > r + 80;
  return [pixels.some(isBlue), pixels.some(([r, , b]) => r > b + 80)];
}"""


def test_a_month_shows_its_peak_its_gaps_and_every_lab_value(server, visit, browser_page):
    def in_small_pages(route):
        url = route.request.url
        route.continue_(
            url=f"{url}&limit=500" if "/trend?" in url else url.replace("=1000", "=100")
        )

    browser_page.route(lambda url: "/trend?" in url or "limit=1000" in url, in_small_pages)
    visit("month", "&span=2592000").reload()  # It may have the period already.
    figure = browser_page.locator("#trends[aria-busy=false] figure").first

    def colours(hours_ago, value):
        time = (server.now - hours_ago * HOUR).timestamp() * 1000
        return figure.evaluate(BLUE_AND_AMBER_AT, [time, value])

    _, highest, lowest, _, _, dots, rings = plotted(figure)
    assert (max(filter(None, highest)), min(filter(None, lowest))) == (160, 70)
    assert len([*filter(None, dots + rings)]) == 360
    assert colours(PEAK[1], 159)[0]
    assert colours(PEAK[1], 63)[1]
    assert colours(100, 159) == colours(100, 63) == [False, False]
    figure.evaluate(
        "({ plot }) => { plot.series[5].show = plot.series[6].show = false; plot.redraw() }"
    )
    assert [colours(h, 70)[0] for h in (100, GAP[24], STOP[24], 700)] == [True, False, False, True]


def test_a_zoom_reads_finer_buckets_and_outlives_a_refresh(server, visit):
    page = visit("month", "&span=2592000")
    figure, over = page.locator("#trends figure").first, page.locator("#trends .u-over").first

    def point_at(hours_ago):
        time = (server.now - hours_ago * HOUR).timestamp() * 1000
        over.hover(
            position={"x": figure.evaluate("(f, t) => f.plot.valToPos(t, 'x')", time), "y": 50}
        )
        return figure.locator("figcaption")

    point_at(STOP[24]).get_by_text("no value; stopped").wait_for()
    point_at(PEAK[1]).get_by_text("worst quality uncertain").wait_for()
    point_at(320)
    page.mouse.down()
    point_at(280)
    page.mouse.up()
    page.get_by_text("Zoomed:").wait_for()
    point_at(PEAK[1] - 0.25).get_by_text(": 160.0 (interval 158.0 to 162.0); uncertain").wait_for()
    scale = "({ plot }) => [plot.scales.x.min, plot.scales.x.max]"
    start, end = zoomed = figure.evaluate(scale)
    assert (end - start) / 3.6e6 == pytest.approx(40, abs=2)
    page.reload()
    page.get_by_text("Zoomed:").wait_for()
    with page.expect_response(lambda response: "/drift?" in response.url):
        poll(page)
    assert figure.evaluate(scale) == zoomed
    button(page, "Back to now").click()
    assert "from=" not in page.url


def test_one_undo_undoes_the_one_reset_that_it_names(server, visit):
    add(server, "reset", 70, server.now)
    first = "2026-01-01T00:00:00Z"
    control(server, "reset", reset=first)
    page = visit("reset")
    assert "reset (unit)" in answer_dialog(page, button(page, "Reset").click)
    page.locator("#drift").get_by_text("1 Jan 2026").wait_for(state="detached")
    question = answer_dialog(page, button(page, "Undo reset").click)
    assert "The reset at 1 Jan 2026, 01:00:00 stays" in question
    page.locator("#drift").get_by_text("1 Jan 2026").wait_for()
    assert drift(server, "reset")["controls"]["reset"] == first

    def another_operator_resets():
        control(server, "reset", reset="2026-02-01T00:00:00Z")

    answer_dialog(page, button(page, "Undo reset").click, meanwhile=another_operator_resets)
    page.get_by_text("Its state changed meanwhile, so nothing was done").wait_for()
    assert drift(server, "reset")["controls"]["earlier_resets"] == [first]


def test_a_waiting_step_is_explained_and_confirmed(server, visit):
    for i, y in enumerate([70 + i / 10 for i in range(10)] + [0] * 3):
        add(server, "step", y, server.now - (13 - i) * HOUR)
    page = visit("step")
    page.get_by_text("A step is waiting. 3 lab values of y").wait_for()
    page.locator("#assets tr", has_text="step unit").get_by_text("step waiting").wait_for()
    control(server, "step", limits={"y": 65})
    poll(page)
    page.locator("#drift").get_by_text("±65", exact=True).wait_for()
    assert "to its limit of -65, short" in answer_dialog(page, button(page, "Confirm").click, None)
    control(server, "step", limits=None)
    poll(page)
    page.locator("#drift").get_by_text("±65", exact=True).wait_for(state="detached")
    step = drift(server, "step")["outputs"]["y"]["waiting_step"]
    question = answer_dialog(page, button(page, "Confirm").click)
    assert "step (unit)" in question
    assert f"to about {step['offset']:.3g}," in question
    page.get_by_text("A step is waiting").wait_for(state="detached")
    assert drift(server, "step")["outputs"]["y"]["offset"] < -60


def test_a_lasting_change_names_its_sensor(server, visit):
    readings, truth = simulate(120, seed=2)
    for i in range(12):
        shifted = readings[10 * i] + [0, 4, 0, 0]
        add(server, "shifted", truth[10 * i, 0], server.now - (12 - i) * HOUR, shifted.tolist())
    log(server, record("shifted", server.now) | {"period": 1200})
    page = visit("shifted")
    page.locator("#asset-notices").get_by_text("Lasting change in fuel since").wait_for()
    page.locator("#alarms").get_by_text("unit, shifted: lasting change in fuel").wait_for()
    page.locator("#sensors tr", has_text="fuel").get_by_text("lasting change").wait_for()


def test_a_shadow_that_is_20_off_is_called_worse(server, visit):
    readings, truth = simulate(200, seed=1)
    for i in range(20):
        row, y = readings[10 * i].tolist(), truth[10 * i, 0]
        add(server, "lab", y, server.now - (20 - i) * HOUR, row, "shadowed")
    page = visit("unit-1")
    page.get_by_role("link", name="Models").click()
    page.get_by_text("y: The shadow is worse. On 20 lab values").wait_for()
    lab = server.get("/models/shadowed").json()["release"]["shadow"]["lab"]["y"]
    assert (lab["verdict"], round(lab["shadow_raw_mae"], -1)) == ("worse", 20)
    for row, field in ("Raw", "shadow_raw_mae"), ("Corrected", "shadow_mae"):
        assert f"{lab[field]:.3g}" in page.locator("#model-list tr", has_text=row).inner_text()


def test_metrics_opens_with_the_key(visit):
    page = visit("unit-1")
    page.get_by_role("link", name="Metrics").click()
    page.get_by_text("sensorserve_ready 1.0").wait_for()


def test_assets_are_searched_and_in_natural_order(visit):
    page = visit("unit-1")
    names = page.locator("#assets a")
    page.get_by_label("Search").fill("UNIT-")
    assert names.all_inner_texts() == [f"unit-{i}" for i in range(1, 69)]
    page.get_by_label("Search").fill("unit 68")
    assert names.all_inner_texts() == ["unit-68"]


def test_it_keeps_the_users_place(server, visit):
    page = visit("unit-1")
    table = page.locator("#assets .scroll")
    table.evaluate(
        "t => { t.scrollTop = 200; getSelection().selectAllChildren(t.querySelector('strong')) }"
    )
    selected = page.evaluate("getSelection().toString()")
    log(server, record("unit-29", datetime.now(UTC), y=88.8) | {"period": 1200})
    poll(page)
    page.locator("#assets").get_by_text("88.8").wait_for()
    assert (
        table.evaluate("table => table.scrollTop"),
        page.evaluate("getSelection().toString()"),
    ) == (200, selected)
    assert selected
    assert "Peak 0" not in page.text_content("#traffic-chart")


def test_every_alarm_on_every_model_shows_and_links_to_its_asset(server, visit):
    now = datetime.now(UTC)
    flags = {"faulty": ("air", "frozen"), "off": (None, "drift"), "raw": (None, "uncorrected")}
    flagged = (
        record(name, now) | {"quality": "uncertain", "flags": [{"input": sensor, "code": code}]}
        for name, (sensor, code) in flags.items()
    )
    log(server, record("silent", now - HOUR, y=12.3), *flagged, model="lagged")
    (*history, features), truth = simulate(4)[0].tolist(), simulate(4)[1][3, 0]
    old = {"features": features, "history": history, "measured": {"y": truth}}
    server.post("/models/lagged/observations", json=old | {"time": "2020-01-01T00:00Z"})
    page = visit("unit-1")
    alarms = page.locator("#alarms p")
    for words in (
        "silent: no prediction since",
        "faulty: air is frozen",
        "off: drift: its lab values disagree",
        "raw: uncorrected: its correction could not be loaded",
        "default: y: The last applied",
    ):
        alarms.get_by_text(f"lagged, {words}").wait_for()
    page.get_by_role("status").get_by_text(f"{alarms.count()} alarms").wait_for()
    assert "12.3" not in page.inner_text("#assets")  # An old value is not shown as a current one.
    alarms.get_by_role("link", name="lagged, faulty").click()
    assert page.url.endswith("?model=lagged&asset=faulty")
    assert "frozen" in page.inner_text("#sensors")


@pytest.mark.full
def test_a_hung_service_is_not_ok(server, visit):
    page = visit("unit-1")
    server.process.send_signal(signal.SIGSTOP)
    try:
        page.get_by_role("status").get_by_text("unreachable").wait_for()
        assert "What follows is from" in page.inner_text("#reason")
        assert page.locator("main.old").count() == 1
    finally:
        server.process.send_signal(signal.SIGCONT)
    page.locator("main:not(.old)").wait_for()


def test_an_unreadable_database_is_not_an_empty_one(server, visit):
    page = visit("unit-1")
    database, aside = server.folder / "sensorserve.db", server.folder / "aside.db"
    database.rename(aside)
    try:
        eventually(lambda: server.get("/models/unit/drift").json()["note"])
        page.reload()
        page.locator("#alarms").get_by_text("unit: its prediction log cannot be read").wait_for()
        page.get_by_text("The trend is incomplete or out of date").wait_for()
        page.get_by_text("The lab values cannot be read").wait_for()
        for words in ("None yet", "no alarm", "Nothing is stored", "No predictions"):
            assert words not in page.inner_text("[data-tab=plant]")
    finally:
        aside.rename(database)
        eventually(lambda: not server.get("/models/unit/drift").json()["note"])
