"""A tag that is written in several cases or Unicode forms is one tag, unless it is two series."""

import unicodedata
from pathlib import Path

import pytest

from tests.tables.helpers import long, ramp, values


def names(table):
    return [field.name for field in table.fields[1:]]


def test_a_tag_in_two_cases_is_one(read):
    content = (Path(__file__).parents[1] / "cases/tag_in_two_cases.csv").read_bytes()
    assert names(table := read(content)) == ["Draft", "Feed"]
    assert values(table, "Feed") == [110, 112, 114, 116]
    assert read(content, ignore=("feed",)).find("Feed").role == "ignored"


def test_a_tag_in_two_unicode_forms_is_one_and_is_found_by_either(read):
    forms = [unicodedata.normalize(form, "Kühler") for form in ("NFC", "NFD")]
    table = read(long(*ramp(forms[0], [0, 1, 2, 5, 8, 9]), *ramp(forms[1], [3, 4, 6, 7])))
    assert names(table) == forms[:1]
    assert values(table, forms[0]) == values(table, forms[1]) == list(range(10))


def test_a_tag_may_be_renamed_within_a_file_or_between_two(read):
    parts = ramp("NOX", range(6)), ramp("NOx", range(5, 9))
    for table in (read(*(long(*part) for part in parts)), read(long(*parts[0], *parts[1]))):
        assert (names(table), values(table, "NOX")) == (["NOX"], list(range(9)))


@pytest.mark.parametrize(
    "rows",
    [
        [*ramp("CO", range(5)), ("Co", 2, 0.1)],
        [*ramp("CO", [0, 1]), *ramp("Co", [0, 1])],
        [*ramp("CO", range(0, 30, 2)), *ramp("Co", range(1, 30, 2))],
        [*ramp("CO", [0, 1, 3, 6]), *(("Co", minute, 700 + minute) for minute in (2, 4, 5))],
        [*ramp("CO (ppm)", [0, 1]), *ramp("Co (%)", [2, 3])],
    ],
    ids=["different-values", "always-together", "in-turns", "two-levels", "two-units"],
)
def test_two_series_that_differ_only_in_case_stay_two(read, rows):
    assert names(read(long(*rows))) == ["CO", "Co"]
