"""The native row parser against the plain Python one, and answers that are written in parts."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from sensorserve import extension
from sensorserve.codecs import json_parts, predict_json
from sensorserve.codecs.predict_json import PredictionCodec, decode_in_python, decode_natively
from sensorserve.errors import InvalidError
from sensorserve.extension.bindings.host_code import RowReader
from sensorserve.inference.loading.prepare import compile_model
from sensorserve.inference.pipeline import run_batch
from sensorserve.inference.request import InferenceRequest
from sensorserve.model.card import Column
from tests.support.models import small_model

NAMES = ["a", "ab", 'T "in", °C', "x\\y/[0]", "\0😀"]
NUMBERS = [
    *("0", "-0", "-0.0", "1", "12.5", "1e2", "1E-2", "2.5e+3", "null", "0.1", "4.9e-324", "1e-999"),
    *("9007199254740993", "18446744073709551616", "123456789012345678901234567890.5"),
    *("1.7976931348623157e308", "0.30000000000000004441", "2.2250738585072011e-308"),
]
DAMAGE = [*'[]{}",:-.e0 \\\n', "", "nul", "NaN", "true", "1e999", "\\u", "\0", '"features":', "01"]
LABELS = ["mill", "fan", "fan 2", 'é "[",', "\0", "12"]
MAX_ROWS = 5


@pytest.fixture(scope="module")
def model(device):
    return compile_model("m", 1, small_model(NAMES, ["y", "z"]), extension.load(device))


@pytest.fixture(scope="module", params=["numbers", "a category and windows"])
def any_model(request, model, device):
    """Only the parsers' view of it matters."""
    if request.param == "numbers":
        return model
    kind = Column(name=NAMES[1], mean=0, scale=1, type="category", labels=LABELS)
    card = structs.replace(
        model.card, inputs=[model.card.inputs[0], kind, *model.card.inputs[2:]], window=2
    )
    reader = RowReader.open(
        extension.load(device).path, {c.name: c.labels or () for c in card.inputs}
    )
    return replace(model, card=card, row_reader=reader)


def valid_body(choose, card):
    def joined(items):
        return choose.choice([",", ", ", " ,\n\t"]).join(items)

    def number(name):
        if card.inputs[NAMES.index(name)].labels:
            label = choose.choice([*LABELS, "", "other", None])
            return json.dumps(label, ensure_ascii=choose.random() < 0.5)
        return choose.choice([choose.choice(NUMBERS), repr(choose.uniform(-1e3, 1e3))])

    def row():
        if choose.random() < 0.5:
            return f"[{joined(map(number, NAMES))}]"
        keys = {
            json.dumps(k, ensure_ascii=choose.random() < 0.5): k for k in choose.sample(NAMES, 5)
        }
        return f"{{{joined(f'{key}: {number(name)}' for key, name in keys.items())}}}"

    rows = [row() for _ in range(choose.randint(1, MAX_ROWS))]
    forms = [rows[0], f"[{joined(rows)}]"]
    if card.window > 1:
        size = choose.choice([n for n in range(1, 6) if len(rows) % n == 0])
        windows = (f"[{joined(rows[i : i + size])}]" for i in range(0, len(rows), size))
        forms += [f"[{joined(windows)}]"] * 2
    fields = [f'"features": {choose.choice(forms)}']
    options = ['"intervals": true', '"asset": "a]\\"features\\":"']
    if fields[0].endswith(tuple(forms[:2])) and not fields[0].endswith(tuple(forms[2:])):
        options.append(f'"history": [{joined(row() for _ in range(choose.randrange(3)))}]')
    fields += choose.sample(options, choose.randrange(3))
    return f" {{{joined(choose.sample(fields, len(fields)))} }}\n"


def summary(request):
    """Adding 0 makes -0 into 0. No later step can tell them apart."""
    series = [
        [None if rows is None else (rows + 0.0).tolist() for rows in s] for s in request.series
    ]
    return repr(series), request.intervals, request.asset


def test_every_valid_body_is_read_natively_and_alike(any_model):
    model, choose = any_model, random.Random(0)
    for _ in range(2000):
        body = valid_body(choose, model.card).encode()
        native = decode_natively(body, model, MAX_ROWS)
        assert native is not None, body
        assert summary(native) == summary(decode_in_python(body, model, MAX_ROWS)), body


def test_the_native_parser_takes_no_body_that_python_refuses(any_model):
    model, choose, taken = any_model, random.Random(1), 0
    for _ in range(30_000):
        text = valid_body(choose, model.card)
        at = choose.randrange(len(text) + 1)
        body = (text[:at] + choose.choice(DAMAGE) + text[at + choose.randrange(3) :]).encode()
        try:
            native = decode_natively(body, model, MAX_ROWS)
        except InvalidError as error:  # Its rows were valid, and its history was not.
            with pytest.raises(InvalidError, match=re.escape(str(error))):
                decode_in_python(body, model, MAX_ROWS)
            continue
        if native is not None:
            taken += 1
            assert summary(native) == summary(decode_in_python(body, model, MAX_ROWS)), body
    assert 1000 < taken < 20_000


ROW, NAMED = "[1,2,3,4,5]", json.dumps(dict.fromkeys(NAMES, 1))
DECLINED = {
    "a repeated name in place of another": f'{{"features": {NAMED.replace("ab", "a")}}}',
    "features twice": f'{{"features": {ROW}, "features": []}}',
    "features twice, once escaped": f'{{"features": {ROW}, "f\\u0065atures": [5,4,3,2,1]}}',
    "too many rows": f'{{"features": [{",".join([ROW] * 6)}]}}',
    "ragged rows with the right total": '{"features": [[1,2,3,4], [5,6,7,8,9,10]]}',
    "a number after a row": f'{{"features": [{ROW}, 1]}}',
    "a second document": f'{{"features": {ROW}}} {{}}',
    "a second closing brace": f'{{"features": {ROW}}}}}',
}


@pytest.mark.parametrize("body", DECLINED.values(), ids=DECLINED)
def test_the_native_parser_declines(model, body):
    assert decode_natively(body.encode(), model, MAX_ROWS) is None


def test_a_large_body_reads_alike_with_and_without_the_library(model):
    rows = np.random.default_rng(0).normal(size=(20_000, 5))
    body, codec = json.dumps({"features": rows.tolist()}).encode(), PredictionCodec()
    np.testing.assert_array_equal(decode_natively(body, model, 20_000).readings, rows)
    plain = replace(model, row_reader=None)
    np.testing.assert_array_equal(codec.decode(body, {}, plain, 20_000).readings, rows)
    with pytest.raises(InvalidError, match="20,000 rows, more than the limit of 19,999"):
        codec.decode(body, {}, model, 19_999)


@pytest.mark.parametrize("at_once", [1, 7, 64])
def test_parts_join_to_the_whole_answer(model, monkeypatch, at_once):
    readings = np.random.default_rng(0).choice([10, 11, 12, 99, np.nan], (50, 5))
    readings[10:30], readings[40] = 10, np.nan
    request = InferenceRequest(readings)
    (result,) = run_batch(model, [request])
    (whole,) = PredictionCodec().encode(model, request, result)[1]
    monkeypatch.setattr(json_parts, "_VALUES_AT_ONCE", at_once)
    parts = list(PredictionCodec().encode(model, request, result)[1])
    assert (b"".join(parts), len(parts) > 5) == (whole, True)
    rows, columns = np.nonzero(~(readings < 20))
    flags = [(flag["row"], flag["input"]) for flag in json.loads(whole)["flags"]]
    assert flags == [(row, NAMES[column]) for row, column in zip(rows, columns, strict=True)]


def test_a_history_is_read_natively_too(model, monkeypatch):
    monkeypatch.setattr(predict_json, "rows_array", None)
    body = f'{{"history": [{NAMED}, {ROW}], "features": {ROW}}}'.encode()
    assert decode_natively(body, model, MAX_ROWS).history.tolist() == [[1] * 5, [1, 2, 3, 4, 5]]
