"""The status page with categories and whole numbers, in Chromium."""

from datetime import UTC, datetime, timedelta
from itertools import groupby

import pytest
from msgspec.structs import replace

from sensorserve.model.format.file import Model, read_model
from sensorserve.registry.folder import add_version
from tests.support.browser import fits_its_width, open_page, plotted, poll
from tests.support.server import Server
from tests.support.typed import KINDS, save_mill, save_pump

ODD, BIG = KINDS[2], 2**53 - 3


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("page")
    save_mill(folder / "models", [f"k{i}" for i in range(300)])
    pump = read_model(save_pump(folder / "plain", period="20m"))
    wear, state, following = pump.card.outputs
    outputs = [wear, replace(state, labels=[" calm ", ODD]), following]
    add_version(folder / "models", "pump", Model(pump.network, replace(pump.card, outputs=outputs)))
    now, records = datetime.now(UTC), []
    for i in range(60):
        features = {"flow": 1, "head": 2, "kind": ODD, "starts": BIG - i, "vibration": 1}
        state = " calm " if i // 10 % 2 else ODD
        predictions = {"wear": i % 7 / 4, "state": state, "next": BIG - i + 1}
        record = {"asset": "a", "time": (now - timedelta(minutes=20 * i)).isoformat()}
        record |= {"period": 1200, "version": "1", "quality": "good"}
        records.append(record | {"features": features, "predictions": predictions})
    with Server(folder) as server:
        server.post("/models/pump/predictions", json={"records": records}).raise_for_status()
        yield server


@pytest.fixture(scope="module")
def page(server):
    with open_page(f"{server.url}/") as page:
        yield page


def test_the_plant_tab_shows_labels_and_takes_them_as_lab_values(server, page):
    page.goto(f"{server.url}/?model=pump&asset=a")
    page.locator("#trends[aria-busy=false] figure").nth(2).wait_for()
    assert f"state {ODD}" in page.inner_text("#assets")
    assert f"{BIG + 1:,}" in page.inner_text("#assets")
    assert ODD in page.inner_text("#sensors")
    trend = page.locator("#trends figure").nth(1)
    lanes = trend.evaluate("({ plot }) => plot.axes[1].values(plot, [0, 1])")
    assert lanes == [" calm ", ODD]
    runs = [
        [height for height, _ in groupby(lane) if height is not None]
        for lane in plotted(trend)[1:3]
    ]
    assert runs == [[0] * 3, [1] * 3]
    page.locator("#lab").get_by_label("state").select_option(" calm ")
    page.get_by_role("button", name="Add").click()
    page.locator("#receipt").get_by_text("never corrected").wait_for()
    trend.get_by_text("1 lab value in").wait_for()
    assert [height for height in plotted(trend)[-2] if height is not None] == [0]
    poll(page)
    page.locator("#drift").get_by_text("right in 0% of 1").wait_for()
    page.locator("#lab-values").get_by_text("stored").wait_for()
    (stored,) = server.get("/models/pump/observations?asset=a").json()["observations"]
    assert stored["measured"] == {"state": " calm "}
    assert "NaN" not in page.inner_html("main")
    page.set_viewport_size({"width": 360, "height": 900})
    assert fits_its_width(page)


def test_a_new_assets_readings_offer_a_categorys_labels(server, page):
    page.goto(f"{server.url}/?model=pump&asset=new")
    form = page.locator("#lab")
    form.get_by_label("kind").select_option(ODD)
    for name in ("wear", "flow", "head", "starts", "vibration"):
        form.get_by_label(name).fill("1")
    form.get_by_label("They were steady").check()
    page.get_by_role("button", name="Add to new").click()
    page.locator("#receipt").get_by_text("Stored and applied").wait_for()
    (stored,) = server.get("/models/pump/observations?asset=new").json()["observations"]
    assert stored["features"]["kind"] == ODD
    assert stored["history_rows"] == server.get("/models/pump").json()["window"] - 1


def test_the_form_tries_a_typed_model_over_time(page):
    page.get_by_role("link", name="Models").click()
    page.locator("#model").select_option("pump")
    form = page.locator("#readings")
    form.get_by_label("kind").select_option(ODD)
    form.get_by_label("vibration").fill("1")
    form.get_by_label("starts").fill("1.5")
    assert not page.evaluate("document.getElementById('try').checkValidity()")
    form.get_by_label("starts").fill(str(BIG))
    page.get_by_role("button", name="Predict").click()
    page.get_by_text("Quality: good").wait_for()
    rows = page.locator("#answer tr").all_inner_texts()
    assert rows[2:] == [f"state\t{ODD}\t\u2013", f"next\t{BIG + 1:,}\t\u2013"]


def test_very_many_labels_are_typed_and_suggested(page):
    page.get_by_role("link", name="Models").click()
    page.locator("#model").select_option("pump")
    page.reload()
    page.locator("#readings").get_by_label("vibration").wait_for()  # The choice is in the address.
    page.locator("#model").select_option("mill")
    kind = page.locator("#readings").get_by_label("kind")
    assert kind.evaluate("input => input.list.options.length") == 300
    page.locator("#readings").get_by_label("load").fill("2")
    for label, shown in ("k299", "2,992"), ("k300", "Quality: bad; kind has an unknown category"):
        kind.fill(label)
        page.get_by_role("button", name="Predict").click()
        page.locator("#answer").get_by_text(shown).wait_for()
