"""Which changes of a column's type or labels would break callers."""

import pytest
from msgspec.structs import replace

from sensorserve.model.card import Column, ModelCard, TensorSpec
from sensorserve.registry.compatibility import (
    held_back,
    incompatibility,
    replaces_in_place,
    why_no_shadow,
)

NUMBER = Column(name="x", mean=0, scale=1)
WHOLE, BYTE = replace(NUMBER, type="integer"), replace(NUMBER, type="integer", holds=(0, 255))


def category(labels):
    return replace(NUMBER, type="category", labels=[*labels])


def card(reading=NUMBER, output=NUMBER, **fields):
    return ModelCard(inputs=[reading], outputs=[replace(output, name="y")], **fields)


def giving(name):
    return card(output_tensors=[TensorSpec(name, "float32", [1], 1)])


CHANGES = {
    "input labels reordered": (card(category("ab")), card(category("ba")), None),
    "an input label added": (card(category("ab")), card(category("cab")), None),
    "an input label lost": (card(category("ab")), card(category("ac")), "lacks the label 'b'"),
    "an input becomes a category": (card(), card(category("12")), "a category, not a number"),
    "an input becomes a number": (card(category("12")), card(WHOLE), "a number, not a category"),
    "an input becomes whole": (card(), card(WHOLE), "takes only whole numbers"),
    "an input takes fractions": (card(WHOLE), card(), None),
    "an input holds less": (card(WHOLE), card(BYTE), "takes only 0 to 255"),
    "an input holds more": (card(BYTE), card(WHOLE), None),
    "the reader marks an input": (card(), card(replace(NUMBER, holds=(-9, 9))), None),
    "the reader marks an output": (card(), card(output=WHOLE), None),
    "an output's mark is not read": (card(output=WHOLE), card(), None),
    "an output gets labels": (card(output=WHOLE), card(output=category("ab")), "a category, not"),
    "output labels reordered": (
        card(output=category("ab")),
        card(output=category("ba")),
        "has the labels 'b', 'a', not 'a', 'b'",
    ),
    "an output label added": (card(output=category("a")), card(output=category("ab")), "labels"),
    "an output tensor renamed": (giving("wear"), giving("life"), "lacks the output tensor wear"),
    "an output tensor named": (card(), giving("wear"), None),
}


@pytest.mark.parametrize(("old", "new", "cause"), CHANGES.values(), ids=CHANGES)
def test_a_change(old, new, cause):
    why = incompatibility(old, new)
    assert cause in why if cause else why is None


def test_a_label_that_any_live_version_took_must_stay():
    cards = dict(enumerate(card(category(labels)) for labels in ("a", "ab", "a", "ba")))
    assert held_back(cards).keys() == {2}


def test_a_file_that_is_overwritten_must_keep_its_indices():
    assert replaces_in_place(card(category("ab")), card(category("abc")))
    assert not replaces_in_place(card(category("ab")), card(category("ba")))


def test_a_shadow_may_have_other_labels_but_not_numbers_for_them():
    live = card(category("ab"), category("ab"))
    assert why_no_shadow(live, card(category("bc"), category("c"))) is None
    for shadow in card(WHOLE, category("ab")), card(category("ab"), WHOLE):
        assert "a number, not a category" in why_no_shadow(live, shadow)


def test_a_longer_average_needs_more_history_from_callers():
    short, long = (card(average=60 * rows, period=60, window=rows) for rows in (10, 30))
    assert "averages over 10m, so it needs 9 rows of history, not 0" in incompatibility(
        card(), short
    )
    assert "needs 29 rows of history, not 9" in incompatibility(short, long)
    assert (incompatibility(long, short), incompatibility(short, card())) == (None, None)
