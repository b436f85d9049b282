"""A real Chromium."""

import contextlib
import shutil

from tests.support.needs import need_program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.contextmanager
def open_page(url, width=1200, also="data:", **options):
    """Yields the page. It fails on any script error, and on a request to anywhere else."""
    from playwright.sync_api import sync_playwright

    problems, home = [], "/".join(url.split("/")[:3]) + "/"
    # The headless shell starts in a third of the whole browser's time.
    program = shutil.which("chromium-headless-shell") or need_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        page = browser.new_page(viewport={"width": width, "height": 900}, **options)
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: problems.append(error))
        allowed = home, also, "data:", f"blob:{home}"
        page.on("request", lambda r: r.url.startswith(allowed) or problems.append(r.url))
        # The page's own policy stops such a request before it leaves the browser.
        page.on("requestfailed", lambda r: r.failure == "csp" and problems.remove(r.url))
        page.goto(url)
        yield page
        browser.close()
    assert not problems, problems


def poll(page):
    """Makes the status page refresh now, as it does when a user returns to it."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def answer_dialog(page, act, reply="", meanwhile=lambda: None):
    """Does something that opens a dialog, and returns its text. A reply of None cancels it."""
    messages = []

    def answer(dialog):
        messages.append(dialog.message)
        meanwhile()
        dialog.dismiss() if reply is None else dialog.accept(reply)

    page.once("dialog", answer)
    act()
    (message,) = messages
    return message


def plotted(figure):
    """Returns the chart's times in milliseconds, and each of its series."""
    return figure.evaluate("figure => figure.plot.data")


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
