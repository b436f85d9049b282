"""Sentinels, wild values and stops halt `train`, and the flags that it prints put them right."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sensorserve.model.format.file import read_card
from tests.support.commands import command
from tests.support.needs import need_data
from tests.support.reactor import (
    NOISE_ERROR,
    linear_error,
    planted,
    purity,
    reactor,
    refusal,
    rows_to_fit,
    saved,
    stopped,
)
from tests.training.plants import delayed, plant

EXAMPLES = Path(__file__).parents[3] / "examples"
CLEAN = reactor()
FULL = pytest.mark.full
SOME = np.arange(37, 2000, 100)


def noise(mean, deviation, rows=200):
    return (
        np.random.default_rng([1, rows, int(100 * deviation)])
        .normal(mean, deviation, rows)
        .round(3)
    )


def first_few(count, cases):
    """Returns the cases, with all but the first few left to the full run."""
    return [pytest.param(case, marks=[FULL] * (i >= count)) for i, case in enumerate(cases)]


def share(part, seed=0):
    return np.flatnonzero(np.random.default_rng(seed).random(len(CLEAN)) < part)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words_for(frame, layout="wide", target="Purity"):
    return f"{saved(frame, Path('data.csv'), layout)} --target {target}"


def mended(words, tolerance=1.1):
    """Pastes the printed flags. Returns the message, the flags and the rows, which must fit."""
    message, flags = refusal(words)
    data = rows_to_fit(f"{words} {flags}")
    assert linear_error(data) < tolerance * NOISE_ERROR, (message, flags)
    return message, flags, data


@pytest.mark.parametrize(
    ("column", "rows", "value", "flag"),
    [
        pytest.param("Temp", SOME, -999, "-999", id="-999"),
        pytest.param("Temp", [5], -9999, "-9999", id="once", marks=FULL),
        pytest.param("Temp", share(0.3), -999.9, "-999.9", id="30%", marks=FULL),
        pytest.param("Purity", SOME, -999, "-999", id="in the target", marks=FULL),
        pytest.param("Ratio", SOME, -99, "Ratio=-99", id="in a set point", marks=FULL),
        pytest.param("Ratio", SOME, -1, "Ratio=-1", id="-1 in a set point", marks=FULL),
        pytest.param("Temp", SOME, 9999, "Temp=9999", id="9999", marks=FULL),
        pytest.param("Feed", slice(300, 900), 32767, "Feed=32767", id="32767 for hours"),
        pytest.param("Feed", [9], 65535, "Feed=65535", id="65535", marks=FULL),
        pytest.param("Temp", SOME, -200, "Temp=-200", id="-200", marks=FULL),
        pytest.param("Temp", SOME, 7999, "Temp=7999", id="7999", marks=FULL),
        pytest.param("Temp", SOME, 1e30, "1e+30", id="1e30", marks=FULL),
        pytest.param("Temp", [7], 9.9e37, "9.9e+37", id="9.9e37", marks=FULL),
        pytest.param("Temp", SOME, -3.4028235e38, "-3.4028235e+38", id="float32's largest"),
        pytest.param("Temp", SOME, 1.7e308, "1.7e+308", id="float64's largest", marks=FULL),
        pytest.param("Temp", SOME, 0, "Temp=0", id="zeros", marks=FULL),
        pytest.param("Feed", [700], 0, "Feed=0", id="one zero", marks=FULL),
        pytest.param("Temp", share(0.3), 0, "Temp=0", id="30% zeros", marks=FULL),
        pytest.param("Temp", slice(300, 900), 0, "Temp=0", id="zero for hours"),
        pytest.param(
            "Purity", slice(300, 400), 0, "Purity=0", id="zeros in the target", marks=FULL
        ),
        pytest.param("Press", SOME, -1, "Press=-1", id="-1", marks=FULL),
        pytest.param("Purity", SOME, 100, "Purity=100", id="100", marks=FULL),
        pytest.param("Temp", SOME, -99.99, "Temp=-99.99", id="scaled", marks=FULL),
        pytest.param("Temp", SOME, 1372.4, "Temp=1372.4", id="arbitrary"),
        pytest.param(
            "Feed", slice(300, 900), 12345, "Feed=12345", id="arbitrary for hours", marks=FULL
        ),
    ],
)
def test_a_sentinel_halts_and_inspect_gives_the_same_flag(column, rows, value, flag):
    message, flags, data = mended(words_for(planted(CLEAN, rows, **{column: value})))
    assert flags == f"--missing {flag}"
    assert f"sentinel in {column!r}" in message
    (learnt,) = (c for c in data.inputs + data.outputs if c.name == column)
    assert CLEAN[column].min() <= learnt.min < learnt.max <= CLEAN[column].max()
    assert command("inspect data.csv").rstrip().endswith(f"give {flags}")


@pytest.mark.parametrize("layout", first_few(1, ["long", "wide", "untimed"]))
def test_every_fault_is_in_one_message(layout):
    frame = planted(planted(stopped(CLEAN), SOME, Temp=-999), SOME + 1, Temp=-9999, Press=0)
    frame = frame.rename(columns={"Feed": "Feed 'A' $1", "Press": "dP=p1-p2 (bar)"})
    message, flags, data = mended(words_for(frame, layout))
    assert (message.count("sentinel"), message.count("stopped")) == (3, 1)
    assert "--missing dP=p1-p2=0 " in flags
    assert len(data.truth) == 1800


@FULL
def test_columns_that_drop_to_zero_together_are_no_stop():
    _, flags, _ = mended(words_for(planted(CLEAN, SOME, Feed=0, Temp=0, Press=0)))
    assert flags == "--missing Feed=0 --missing Temp=0 --missing Press=0"


@FULL
def test_a_code_that_is_real_in_another_column_is_named_by_its_column():
    frame = planted(CLEAN.assign(Draft=(-10 * CLEAN.Feed).round()), SOME, Temp=-999)
    assert (frame.Draft == -999).any()
    assert refusal(words_for(frame))[1] == "--missing Temp=-999"


@FULL
def test_only_the_columns_and_rows_in_use_count():
    words = words_for(planted(CLEAN, SOME, Temp=-999))
    for flags in ("--ignore Temp", "--input Feed", "--where 'Temp > 0'"):
        assert len(rows_to_fit(f"{words} {flags}").truth) >= 1980


@FULL
def test_each_kind_of_finding_has_its_own_way_to_be_called_real():
    words = words_for(planted(planted(stopped(CLEAN), SOME, Temp=-999), SOME, Press=9999))
    assert refusal(f"{words} --missing none")[1] == "--where 'Feed > 50'"
    assert refusal(f"{words} --keep-stopped --missing Press=none")[1] == "--missing -999"
    data = rows_to_fit(f"{words} --keep-stopped --missing none --missing Press=9999")
    assert [(c.min, c.max < 300) for c in data.inputs[:2]] == [(0, True), (-999, True)]
    assert data.inputs[2].max < 10


@pytest.mark.parametrize(
    ("column", "values", "flag"),
    [
        pytest.param("Temp", [8421.5], "--missing Temp=8421.5", id="one", marks=FULL),
        pytest.param(
            "Purity", [505], "--where 'Purity < ", id="a slipped decimal point", marks=FULL
        ),
        pytest.param("Temp", noise(-5000, 900, 20), "--where 'Temp > ", id="many", marks=FULL),
        pytest.param("Temp", np.linspace(225, 5000, 20), "--where 'Temp < ", id="of all sizes"),
    ],
)
def test_wild_values_halt(column, values, flag):
    frame = planted(CLEAN, SOME[: len(values)], **{column: values})
    message, flags, data = mended(words_for(frame), tolerance=1.2)
    assert "far from all its others" in message
    assert flags.startswith(flag)
    assert len(data.truth) >= 1980


@pytest.mark.parametrize(
    ("column", "rows", "values"),
    [
        pytest.param("Temp", slice(1400, 2000), noise(1370, 0.5, 600), id="burnt out", marks=FULL),
        pytest.param("Temp", slice(900), CLEAN.Temp[:900] * 1.8 + 32, id="Fahrenheit", marks=FULL),
        pytest.param("Purity", slice(1600, 2000), noise(0.1, 0.1, 400), id="a dead analyser"),
        pytest.param("Purity", slice(700), CLEAN.Purity[:700] / 100, id="a fraction", marks=FULL),
        pytest.param(
            "Purity", np.arange(2000) % 200 < 10, noise(85, 0.1, 100), id="span gas", marks=FULL
        ),
    ],
)
def test_a_long_fault_with_many_values_halts(column, rows, values):
    message, _, data = mended(words_for(planted(CLEAN, rows, **{column: values})))
    assert f"{column!r} has {len(values)} values far from" in message
    assert len(data.truth) == len(CLEAN) - len(values)


def with_lab(frame, **results):
    """Returns the words to train on a result every 20 minutes. `results` are planted in three."""
    saved(planted(frame[["Purity"]][10::20], [3, 20, 70], **results), "lab.csv")
    return f"{words_for(frame.drop(columns='Purity'))} --lab lab.csv"


@FULL
def test_a_sentinel_in_a_lab_file():
    assert mended(with_lab(CLEAN, Purity=-999), 1.3)[1] == "--missing -999"
    assert mended(with_lab(CLEAN, Purity=0), 1.3)[1] == "--missing Purity=0"
    assert (
        len(rows_to_fit(f"{with_lab(CLEAN, Purity=0)} --lab-flags '--missing Purity=0'").truth)
        == 97
    )


def test_a_sentinel_is_found_before_it_is_averaged():
    words = f"{with_lab(planted(CLEAN, SOME - 10, Temp=0))} --average 10m"
    assert refusal(words)[1] == "--missing Temp=0"


def ramped(frame, first, end, ramp=40, lag=0, **values):
    """Returns a stop with a ramp down before it, slow cooling in it, and a ramp up after it."""
    t, held = np.arange(len(frame)), frame.Purity.iloc[first - ramp]
    load = np.clip(np.maximum(first - t, t - end) / ramp, 0, 1)
    cooled = np.exp(-np.maximum(t - first, 0) / 40)
    heat = np.maximum(cooled, np.clip((t - end) / (ramp + lag), 0, 1))
    frame = frame.assign(Feed=frame.Feed * load, Temp=60 + (frame.Temp - 60) * heat).round(3)
    return planted(frame, slice(first - ramp, end + ramp + lag), **{"Purity": held} | values)


STOPS = {
    "the usual one": stopped(CLEAN),
    "brief": stopped(CLEAN, 800, 806),
    "several": stopped(stopped(stopped(CLEAN), 100, 150), 1900, 2000),
    "most of the file": stopped(CLEAN, 200, 1850),
    "noisy flow": stopped(CLEAN, Feed=noise(0.3, 0.4), Temp=noise(60, 1), Press=noise(0, 0.02)),
    "a meter's offset": stopped(CLEAN, Feed=noise(2, 0.1), Purity=noise(50, 1)),
    "a calculated target": stopped(CLEAN, Purity=4 * CLEAN.Ratio[800:1000] + noise(-48, 0.1)),
    "hot standby": planted(CLEAN, slice(800, 1000), Feed=0, Purity=48.2),
    "a target of zero": stopped(CLEAN, Purity=0),
    "a target near zero": stopped(CLEAN, Purity=noise(0.2, 0.1)),
    "a quiet target": stopped(CLEAN, Purity=noise(50, 0.1)),
    "an erratic target": stopped(CLEAN, Purity=noise(50, 3)),
    "no target": stopped(CLEAN, Purity=np.nan),
    "all zeros": stopped(CLEAN, Temp=0, Press=0, Ratio=0, Purity=0),
}


@pytest.mark.parametrize("name", first_few(2, STOPS))
def test_a_stop_halts_with_a_condition_on_an_input(name):
    frame = STOPS[name]
    message, flags, data = mended(words_for(frame))
    assert flags == "--where 'Feed > 50'"
    assert "sentinel" not in message
    assert len(data.truth) == (frame.Feed > 50).sum()
    assert "sentinel" not in command("inspect data.csv")


@FULL
def test_a_stop_is_shown_by_its_times_or_its_rows():
    times = "200 rows (2026-11-02 13:20:00 to 2026-11-02 16:39:00)"
    assert times in refusal(words_for(stopped(CLEAN)))[0]
    assert "200 rows (row 801 to row 1,000)" in refusal(words_for(stopped(CLEAN), "untimed"))[0]
    assert mended(words_for(stopped(CLEAN).sample(frac=1, random_state=0), "untimed"))


@pytest.mark.parametrize("lag", first_few(1, [60, 0]))
@pytest.mark.parametrize("values", first_few(1, [{}, {"Purity": 0}]), ids=["held", "zero"])
def test_the_condition_removes_the_ramps_too(lag, values):
    frame = ramped(reactor(8000), 3000, 3400, lag=lag, **values)
    message, flags = refusal(words := words_for(frame))
    assert "sentinel in 'Feed'" not in message
    data = rows_to_fit(f"{words} {flags}")
    assert data.outputs[0].min > 30
    assert 0 <= len(data.truth) - (8000 - 480 - lag) <= 12, flags


@FULL
def test_a_stop_that_only_an_unused_column_shows_gets_a_condition_on_an_input():
    words = words_for(stopped(CLEAN, Purity=noise(50, 1)))
    _, flags, _ = mended(f"{words} --input Temp --input Press --input Ratio", tolerance=1.4)
    assert flags.startswith("--where 'Temp > ")


@FULL
def test_a_running_switch_is_not_the_condition():
    frame = stopped(CLEAN)
    frame.insert(0, "Running", (frame.Feed > 0) * 1)
    assert mended(words_for(frame))[1] == "--where 'Feed > 50'"


@FULL
def test_a_unit_that_only_goes_cold():
    frame = planted(CLEAN, slice(800, 1000), Temp=noise(60, 1), Purity=48.2)
    assert mended(words_for(frame))[1].startswith("--where 'Temp > ")


@pytest.mark.parametrize(
    "result", first_few(1, [48.2, 0, np.nan, noise(50, 5)]), ids=["held", "zero", "none", "noisy"]
)
def test_a_stop_with_a_lab_file(result):
    assert mended(with_lab(stopped(CLEAN, Purity=result)), 1.3)[1] == "--where 'Feed > 50'"


def fleet(**frames):
    return (
        f"{words_for(pd.concat(f.assign(Unit=n) for n, f in frames.items()))} --asset-column Unit"
    )


@FULL
def test_a_stop_in_a_fleet_names_the_asset():
    message, flags, _ = mended(fleet(A=CLEAN, B=stopped(reactor(seed=1))))
    assert ("('B' 2026-11-02 13:20:00 to" in message, flags) == (True, "--where 'Feed > 50'")
    assert mended(fleet(A=CLEAN, B=stopped(CLEAN, 0, 2000)))[1] == "--where 'Feed > 50'"


@FULL
def test_a_small_asset_is_not_a_stopped_one():
    small = CLEAN.assign(Feed=CLEAN.Feed / 20, Press=CLEAN.Press / 20)
    assert len(rows_to_fit(fleet(A=CLEAN, B=small)).truth) == 4000
    words = fleet(A=CLEAN, B=stopped(small))
    assert len(rows_to_fit(f"{words} {refusal(words)[1]}").truth) == 3800


@pytest.mark.parametrize("layout", first_few(1, ["wide", "zoned", "untimed"]))
def test_a_frozen_logger(layout):
    frame = planted(CLEAN, slice(800, 1000), **CLEAN.iloc[799])
    if layout == "zoned":
        frame, layout = frame.tz_localize("Europe/Berlin"), "wide"
    message, flags, data = mended(words_for(frame, layout))
    assert "logger looks frozen in 200 rows" in message
    assert flags.startswith("--exclude-period" if layout == "wide" else "--where")
    assert len(data.truth) == (1800 if layout == "wide" else 1799)


@pytest.mark.parametrize("layout", first_few(1, ["wide", "untimed"]))
def test_a_stuck_input(layout):
    frame = planted(CLEAN, slice(1500, 2000), Temp=CLEAN.Temp.iloc[1499])
    message, _, data = mended(words := words_for(frame, layout))
    assert "'Temp' looks stuck in 500 rows" in message
    assert 1495 < len(data.truth) <= 1500
    assert len(rows_to_fit(f"{words} --keep-stopped").truth) == 2000


def sound_plants(seed):
    """Returns plants that run all the time, though a column is zero or far off for a while."""
    random, clean = np.random.default_rng(seed), reactor(seed=seed)
    t, count = np.arange(len(clean)), len(clean)
    on, level = t // random.integers(100, 400) % 2 == 1, random.normal(40, 0.5, count)
    sun = np.maximum(np.sin(2 * np.pi * t / 24), 0) * random.uniform(500, 900, count)
    air = (
        12 + 5 * np.sin(2 * np.pi * (t - 3) / 24) + 4 * np.sin(t / 80) + random.normal(0, 1, count)
    )
    weather = clean[[]].assign(Sun=sun, Air=air, Wind=random.weibull(2, count))
    rain = random.exponential(3, count) * (random.random(count) < 0.1)

    def following(**columns):
        frame = clean.assign(**columns)
        return frame.assign(Purity=purity(frame, random))

    return {
        "a spare pump": clean.assign(Spare=on * level),
        "a spare pump and its current": clean.assign(Spare=on * level, Amps=on * level[::-1] / 4),
        "a spare pump that follows the feed": clean.assign(Spare=on * clean.Feed * 0.3),
        "a spare pump that seldom runs": clean.assign(Spare=(abs(t - 900) < 30) * level),
        "a spare pump that seldom rests": clean.assign(Spare=(abs(t - 900) > 100) * level),
        "a pump switched at random": clean.assign(Spare=(random.random(count) < 0.5) * level),
        "duty and standby": clean.assign(A=on * clean.Feed, B=~on * clean.Feed).drop(
            columns="Feed"
        ),
        "dosing": clean.assign(Dose=on * level, Purity=clean.Purity + on * level / 10),
        "two loads": following(Feed=clean.Feed - 70 * on, Press=clean.Press - 3.5 * on),
        "two grades": following(Temp=clean.Temp + 80 * on, Additive=on * level),
        "a valve in manual": following(Temp=clean.Temp.mask(abs(t - 900) < 200, 201.5)),
        "a second stage that cuts in": clean.assign(
            Purity=clean.Purity + 80 * (clean.Feed + 2 * clean.Temp > 506)
        ),
        "a rare grade": following(Temp=clean.Temp + 80 * (abs(t - 900) < 30)),
        "set points": clean.assign(Valve=100 * on, Mode=t // 300 % 3 - 1, Speed=1500 * (t > 60)),
        "solar power": weather.assign(Purity=sun * (1 - air / 250) / 5),
        "weather": weather.assign(Rain=rain, Purity=80 - 2 * air - sun / 50 + level / 40),
        "heavy tails": clean.assign(
            Dust=random.lognormal(0, 1.5, count), Gust=random.standard_t(4, count)
        ),
        "a heavy target": clean.assign(Purity=np.exp(clean.Purity / 3 - 15)),
        "independent rows": pd.DataFrame(plant(200, seed)).rename(columns={"y": "Purity"}),
        "a delay": pd.DataFrame(delayed(300, seed))
        .set_index("Time")
        .rename(columns={"y": "Purity"}),
    }


SEEDS = first_few(1, range(15))


QUICK_PLANTS = "a spare pump", "two grades", "solar power", "heavy tails"


@pytest.mark.parametrize("seed", SEEDS)
def test_sound_plants_pass(seed):
    for name, frame in sound_plants(seed).items():
        if seed or name in QUICK_PLANTS:
            assert len(rows_to_fit(words_for(frame.round(3))).truth) == len(frame), name


@pytest.mark.parametrize("seed", SEEDS)
def test_random_faults_in_random_units_are_put_right(seed):
    random = np.random.default_rng(seed)
    for _ in range(2):
        frame, first = reactor(seed=random.integers(99)), random.integers(1, 1400)
        if has_stop := random.random() < 0.6:
            result = random.choice([0, 47.5, np.nan])
            frame = stopped(frame, first, first + random.integers(30, 600), Purity=result)
        frame = frame.assign(
            Feed=frame.Feed * 10.0 ** random.integers(-3, 3), Temp=frame.Temp + 273
        )
        rows = share(random.choice([0.002, 0.02, 0.2]), seed)
        fault = {random.choice(frame.columns): random.choice([-999, -32768, 1e30, 987654.5])}
        message, _, _ = mended(words_for(planted(frame, rows, **fault)), tolerance=1.15)
        faults = message.count("sentinel") + message.count("far from")  # As one or two are called.
        assert (faults, "stopped" in message) == (1, has_stop), message


SHARED = {
    "turbine/gt_2011.csv": ["CO", "NOX", "TEY"],
    "turbine/gt_2014.csv": ["CO"],
    "power-plant/Folds5x2_pp.csv": ["PE"],
    "concrete/Concrete_Data.csv": ["Concrete compressive strength"],
    "sulfur-unit/SRU.csv": ["y1", "y2"],
    "digester/kamyr_digester.csv": ["Y-Kappa"],
    "distillation/dist_tower.csv": ["VapourPressure"],
    "loggers/U23-001_HOBOware.csv": ["DewPt", "RH", "Temp"],
}


@pytest.mark.parametrize("part", first_few(1, [1, 0.7]))
@pytest.mark.parametrize("name", SHARED)
def test_real_files_and_their_first_parts_pass(name, part):
    lines = need_data(name).read_bytes().splitlines(keepends=True)
    Path("part.csv").write_bytes(b"".join(lines[: int(part * len(lines))]))
    for target in SHARED[name][: 1 if part == 1 else None]:
        assert len(rows_to_fit(f"part.csv --target '{target}'").truth) > 100


@FULL
def test_the_campbell_logger_halts_only_where_its_over_range_code_is_used():
    path = need_data("loggers/campbell_scientific_tao5.dat")
    for target in ("AirTC_Avg", "VW_Avg"):
        message, flags = refusal(words := f"{path} --target {target}")
        assert [line.split()[0] for line in message.splitlines()[1:]] == ["7999", "-7999"]
        assert len(rows_to_fit(f"{words} {flags}").truth) > 1200
    assert rows_to_fit(f"{words} --input RH_Avg --input Rain_mm_Tot --input PAR_Den_Avg")


@FULL
def test_the_examples_halt_on_what_was_planted_in_them():
    assert refusal(f"{EXAMPLES}/boiler.csv --target NOX")[1] == "--missing -999"
    words = f"{EXAMPLES}/kiln.csv.gz --lab {EXAMPLES}/kiln-lab.csv --target FreeLime"
    assert refusal(f"{words} --lab-delay 20m --average 10m")[1] == "--where 'Feed > 50'"


@FULL
def test_the_advised_flags_give_a_sound_model_that_keeps_them():
    frame = planted(ramped(reactor(4000), 1500, 1700, ramp=20), SOME, Temp=-999, Press=0)
    flags = refusal(words := words_for(frame))[1]
    command(f"train {words} {flags} --name m --time-budget 2 --steps 300 --hidden-features 8")
    saved(reactor(seed=5), "later.csv")
    assert json.loads(command("evaluate m later.csv --json"))["outputs"]["Purity"]["mae"] < 0.1
    card = read_card(Path("models/m/1.safetensors"))
    assert [card.sentinels_of(column) for column in card.inputs[1:3]] == [[-999], [-999, 0]]
    assert card.running_when[0].startswith("Feed > ")


@FULL
def test_a_sentinel_halts_a_calibration_and_a_labs_own_is_kept_for_its_target():
    words = f"{with_lab(CLEAN, Purity=0)} --lab-flags '--missing 0'"
    command(f"train {words} --name m --time-budget 1 --steps 20 --hidden-features 8")
    card = read_card(path := Path("models/m/1.safetensors"))
    assert (card.missing_values, card.outputs[0].missing_values) == ([], [0])
    saved(planted(stopped(CLEAN), SOME, Temp=9999), "later.csv")
    flags = refusal(words := f"{path} --name n --calibrate later.csv", "import")[1]
    assert flags == "--missing Temp=9999"
    command(f"import {words} {flags}")
    temp = read_card(Path("models/n/1.safetensors")).inputs[1]
    assert (temp.missing_values, temp.max < 210) == ([9999], True)


def test_it_halts_before_torch_is_imported():
    script = "import sys; sys.modules['torch'] = None; from sensorserve.cli import main; main()"
    words = ["train", "--name", "m", *words_for(stopped(CLEAN)).split()]
    ended = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert (ended.returncode, "\n  --where 'Feed > 50'\n" in ended.stderr) == (1, True)
    assert not Path("models/m").exists()
