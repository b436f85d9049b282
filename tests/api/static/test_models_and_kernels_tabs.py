"""The status page in Chromium."""

import pytest

from sensorserve.ops.opinfo.table import OPS
from tests.support.browser import fits_its_width, open_page
from tests.support.server import READING


@pytest.mark.parametrize("width", [1200, 360])
def test_it_shows_the_service_and_tries_a_prediction(shipped_server, width):
    backend = shipped_server.get("/health/ops").json()["ops"]["relu"]["backend"]
    with open_page(f"{shipped_server.url}/#kernels", width) as page:
        page.locator("#ops table").wait_for()
        assert page.locator("#ops").get_by_text("passed").count() == len(OPS)
        assert backend in page.inner_text("#build")
        page.get_by_role("link", name="Models").click()
        page.get_by_label("AH (%)").fill("")
        for field, value in zip(page.locator("#readings input").all(), READING, strict=True):
            if field.input_value():
                field.fill(str(value))
        page.get_by_role("button", name="Predict").click()
        page.get_by_text("Quality: uncertain; AH is missing").wait_for()
        (expected,) = shipped_server.predict([*READING[:2], None, *READING[3:]]).json()[
            "predictions"
        ]
        assert f"{expected[1]:.1f}" in page.inner_text("#answer")
        page.get_by_label("AH (%)").fill("70")
        assert page.inner_text("#answer") == ""  # It was the answer to other readings.
        page.get_by_role("link", name="Kernels and traffic").click()
        good = shipped_server.metric("rows_total", quality="good")
        shipped_server.predict([READING] * 3)
        page.get_by_text(f"{good + 3:,.0f} good").wait_for()
        assert fits_its_width(page)
