import pytest

from sensorserve.common.durations import format_duration, parse_duration


def test_durations_are_parsed_and_formatted():
    written = ["500ms", "90s", "20 min", "1h30m", "1.5h", "2days", "0"]
    assert [*map(parse_duration, written)] == [0.5, 90, 1200, 5400, 5400, 172800, 0]
    assert [*map(format_duration, [0.5, 90, 5400, 90000])] == ["0.5s", "1m30s", "1h30m", "1d1h"]
    for text in ("20", "", "-5m", "1M", "5mo", "1e9s", "999999999d"):
        with pytest.raises(ValueError, match=r"length of time|ten years"):
            parse_duration(text)
