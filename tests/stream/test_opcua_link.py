"""`OpcUaLink` against a real asyncua server, without a service."""

import asyncio
import functools
import re
import struct
from datetime import UTC, datetime, timedelta

import pytest
from asyncua import ua

from sensorserve.stream.opcua import link as link_module
from sensorserve.stream.opcua import subscription
from sensorserve.stream.plant import PlantError
from sensorserve.stream.spool.file import Spool
from tests.support.opcua import (
    LINES,
    READ_WRITE,
    STATUS_WRITE,
    TIMESTAMP_WRITE,
    Plc,
    SlowLine,
    count_requests,
    make_link,
    publish,
    running,
    until,
    values,
)

TYPE, CODES = ua.VariantType, ua.StatusCodes
A, Y, QUALITY = "ns=2;s=a", "ns=2;s=y", "ns=2;s=quality"
BY_URI = {
    "inputs": {"a": "nsu=urn:line1;s=a", "b": "nsu=urn:line1;s=b"},
    "outputs": {"y": "nsu=urn:line1;s=y"},
}


@pytest.fixture(scope="module")
def shared_plc():
    with asyncio.Runner() as runner:
        runner.run((plc := Plc()).start())
        plc.run = runner.run
        yield plc
        runner.run(plc.server.stop())


@pytest.fixture
def plc(shared_plc):
    shared_plc.run(shared_plc.reset())
    return shared_plc


@pytest.fixture
def link_to(plc, tmp_path):
    return functools.partial(make_link, tmp_path, plc.url)


def in_its_loop(test):
    @functools.wraps(test)
    def run(plc, **fixtures):
        plc.run(test(plc, **fixtures))

    return run


async def swap_lines(plc):
    """Gives line 1 the index 3, where `a` is 7. The old ids are now line 2's, where `a` is 99."""
    await plc.set_namespaces(LINES[::-1])
    await plc.set(A, 99.0)
    await plc.set(Y, -1.0)
    for name in "aby":
        await plc.add(f"ns=3;s={name}", 7.0)


@pytest.mark.parametrize("asset", [{}, BY_URI], ids=["index", "uri"])
@in_its_loop
async def test_ids_follow_their_uri_when_a_session_is_renumbered(plc, link_to, asset):
    async with running(link_to(**asset)) as link:
        address = link.tags.addresses[0]
        await swap_lines(plc)
        assert "renumbered" in (await publish(link, 5.0)).reason
        await until(lambda: "7.0" in values(link, address))
        assert (await publish(link, 6.0)).reason is None
    assert values(link, address) == ["1.0", "7.0"]
    assert (plc.shows(Y), plc.shows("ns=3;s=y")) == ("-1.0 Good", "6.0 Good")


@in_its_loop
async def test_an_index_keeps_its_uri_across_restarts(plc, link_to):
    spool = Spool(None)
    async with running(link_to(spool)):
        pass
    await swap_lines(plc)
    async with running(link_to(spool)) as link:
        await publish(link, 5.0)
    assert (values(link, A), plc.shows(Y), plc.shows("ns=3;s=y")) == (
        ["7.0"],
        "-1.0 Good",
        "5.0 Good",
    )
    with pytest.raises(PlantError, match="ns=2 was 'urn:line1', and is now 'urn:line2'"):
        await link_to(spool, outputs={}).stay_connected()  # An edit may mean either.
    await plc.set_namespaces(["urn:renamed"])
    with pytest.raises(PlantError, match=r"has no namespace 'urn:line1' .* 'urn:renamed'"):
        await link_to(spool).stay_connected()
    async with running(link_to(spool, inputs={"a": "nsu=urn:renamed;s=a"}, outputs={})) as link:
        assert values(link, "nsu=urn:renamed;s=a") == ["99.0"]


@in_its_loop
async def test_a_failed_start_pins_nothing(plc, link_to):
    spool = Spool(None)
    await plc.set_namespaces(["urn:loading"])
    with pytest.raises(PlantError):
        await link_to(spool, inputs={"a": "ns=2;s=absent"}).stay_connected()
    await plc.set_namespaces(["urn:a;b"])
    async with running(link_to(spool, inputs={"a": A, "b": "nsu=urn:a%3Bb;s=b"})) as link:
        assert [values(link, address) for address in link.tags.addresses] == [["1.0"], ["2.0"]]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"inputs": {"a": "ns=2;s=A"}}, "inputs.a: opc.tcp.* says BadNodeIdUnknown"),
        ({"inputs": {"a": "Unit1.Load"}}, "inputs.a is 'Unit1.Load', not a node id"),
        ({"inputs": {"a": "ns=70000;i=1"}}, "not a node id"),
        ({"inputs": {"a": "svr=1;nsu=urn:line1;s=a"}}, "not a node id"),
        ({"alive": "nsu=urn:Line1;s=a"}, "alive: .* no namespace 'urn:Line1'.* 'urn:line1'"),
        ({"outputs": {"y": "ns=2;s=nothing"}}, "outputs.y: .* has no variable"),
        ({"outputs": {"y": "i=2258"}}, "may not write"),
        ({"outputs": {"y": "nsu=urn:line1;s=a"}}, r"outputs.y is .* and so is .* inputs.a"),
        ({"heartbeat": "nsu=urn:line1;s=y"}, r"`heartbeat` is .* and so is .* outputs.y"),
        ({"heartbeat": "ns=2;s=text"}, "`heartbeat`: .* must be a number or a Boolean"),
    ],
    ids=["input", "text", "index", "server", "uri", "output", "rights", "twice", "beat", "type"],
)
@in_its_loop
async def test_a_mistake_is_refused(plc, link_to, changes, words):
    await plc.add("ns=2;s=text", "", TYPE.String)
    with pytest.raises(PlantError, match=words):
        async with link_to(**changes).connected(is_check=True):
            pass


@pytest.mark.parametrize("fault", ["deleted", "silent", "BadTimeout", "lost", "Suspended"])
@in_its_loop
async def test_a_lost_subscription_is_noticed(plc, link_to, monkeypatch, caplog, fault):
    monkeypatch.setattr(link_module, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(subscription, "_QUIET_SECONDS", 0.1)
    if fault == "silent":
        monkeypatch.setattr(subscription, "TIMEOUT_SECONDS", 0.5)
    async with running(link_to()) as link:
        ((number, served),) = plc.subscriptions.subscriptions.items()
        if fault == "deleted":
            await plc.subscriptions.delete_subscriptions([number])
        elif fault == "silent":
            await served.stop()
        elif fault == "BadTimeout":
            await served.enqueue_statuschange(ua.StatusCode(CODES.BadTimeout))
        elif fault == "lost":
            served._notification_seq += 1
        else:
            await plc.set("i=2259", ua.ServerState.Suspended, kind=TYPE.Int32)
        await until(lambda: not link.is_up)
        await plc.set("i=2259", ua.ServerState.Running, kind=TYPE.Int32)
        await until(lambda: len(link.heard[A]) == 2)
    assert fault in caplog.text


@in_its_loop
async def test_nodes_that_go_and_come_are_used_again(plc, link_to, monkeypatch, caplog):
    monkeypatch.setattr(link_module, "_RETRY_SECONDS", (0.02, 0.05))
    monkeypatch.setattr(link_module, "_NODES_PER_RETRY", 1)
    async with running(link_to()) as link:
        await plc.delete("ns=2;s=b")  # For good. It must not keep the others waiting.
        await plc.delete(A, Y)
        await until(lambda: values(link, A) == ["1.0", "nan"])
        assert "BadNodeIdUnknown" in (await publish(link, 5.0)).reason
        await until(lambda: "has no variable" in caplog.text)
        await plc.add(Y, 0, TYPE.Float)
        await plc.add(A, 3.0)
        await until(lambda: values(link, A) == ["1.0", "nan", "3.0"])
        await until(lambda: not link._outputs.missing)
        assert ((await publish(link, 6.0)).reason, plc.shows(Y)) == (None, "6.0 Good")
        (served,) = plc.subscriptions.subscriptions.values()
        assert len(served.monitored_item_srv._monitored_items) == 2  # `a`, and the namespaces.
    assert (caplog.text.count("inputs.b"), "No connection" in caplog.text) == (1, False)


@pytest.mark.parametrize("wait", [0, pytest.param(8, marks=pytest.mark.full)])
@in_its_loop
async def test_a_namespace_and_its_nodes_may_come_after_a_reconnect(plc, link_to, caplog, wait):
    async with running(link_to()) as link:
        await plc.set_namespaces([])
        await until(lambda: "has no namespace" in caplog.text and link.is_up)
        assert "y is not written" in (await publish(link, 5.0)).reason
        await asyncio.sleep(wait)
        await swap_lines(plc)
        await until(lambda: values(link, A)[-1] == "7.0")
        await publish(link, 6.0)
    assert (values(link, A), plc.shows("ns=3;s=y")) == (["1.0", "nan", "7.0"], "6.0 Good")
    assert caplog.text.count("No connection") == 1


@pytest.mark.parametrize(
    ("first", "writes"), [(0, 1), pytest.param(1.2, 5, marks=pytest.mark.full)]
)
@in_its_loop
async def test_slow_replies_keep_the_link_up(plc, tmp_path, caplog, first, writes):
    async with SlowLine(plc.port, first) as line, running(make_link(tmp_path, line.url)) as link:
        line.delay = 1.2
        reasons = {(await publish(link, 5.0)).reason for _ in range(writes)}
        line.delay = 0
        assert (reasons, link.is_up, plc.shows(Y)) == ({None}, True, "5.0 Good")
    assert "No connection" not in caplog.text


@pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "undeclared"])
@in_its_loop
async def test_requests_keep_to_the_servers_limits(plc, link_to, monkeypatch, is_declared):
    async def declare(limit):
        for number in 11705, 11707, 11712, 11714, 24104:
            await plc.set(f"i={number}", limit, kind=TYPE.UInt32)

    inputs, outputs = ({f"{x}{i}": f"ns=2;s={x}{i}" for i in range(20)} for x in "xy")
    for address in inputs.values():
        await plc.add(address, 1, TYPE.Int32)
    for address in outputs.values():
        await plc.add(address, 0.0)
    await declare(6 * is_declared)
    count = functools.partial(count_requests, monkeypatch, most=6)
    sizes = [
        count(plc.attributes, "read", "NodesToRead"),
        count(plc.attributes, "write", "NodesToWrite"),
        count(plc.subscriptions, "create_monitored_items", "ItemsToCreate"),
    ]
    try:
        async with running(link_to(inputs=inputs, outputs=outputs)) as link:
            assert (await publish(link, None, **dict.fromkeys(outputs, 5.0))).reason is None
            assert len(plc.subscriptions.subscriptions) == (4 if is_declared else 1)
    finally:
        await declare(0)
    assert {plc.shows(address) for address in outputs.values()} == {"5.0 Good"}
    if is_declared:
        assert ([*map(max, sizes)], sizes[1]) == ([6, 6, 5], [6, 6, 6, 2])


def refuse_time(write):
    return write.Value.SourceTimestamp and CODES.BadWriteNotSupported


def refuse_both(write):
    return refuse_time(write) or (write.Value.StatusCode.value and CODES.BadWriteNotSupported)


def drop_status(write):
    write.Value = ua.DataValue(write.Value.Value)


def fail_on_time(write):
    return write.Value.SourceTimestamp and CODES.BadInternalError


def fail_on_both(write):
    return refuse_both(write) and CODES.BadInternalError


WITH_STATUS = ["5.0 Good", "6.0 Uncertain", "None Bad", "8.0 Good"]
WITHHELD = ["5.0 Good", "nan Good", "nan Good", "8.0 Good"]
SERVERS = {  # The access bits, how the server treats a write, write_status, and what shows.
    "asyncua": (0, lambda _: None, True, WITH_STATUS),
    "refuses-time": (0, refuse_time, True, WITH_STATUS),
    "refuses-both": (0, refuse_both, True, WITHHELD),
    "drops-status": (0, drop_status, True, WITHHELD),
    "declares-status": (STATUS_WRITE, fail_on_time, True, WITH_STATUS),
    "declares-time": (TIMESTAMP_WRITE, lambda _: None, True, WITHHELD),
    "declares-falsely": (STATUS_WRITE | TIMESTAMP_WRITE, refuse_both, True, WITHHELD),
    "values-only": (0, fail_on_both, False, ["5.0 Good", "6.0 Good", "nan Good", "8.0 Good"]),
}


@pytest.mark.parametrize("name", SERVERS)
@in_its_loop
async def test_only_a_good_prediction_shows_as_good(plc, link_to, monkeypatch, name):
    bits, judge, write_status, expected = SERVERS[name]
    await plc.delete(Y)
    await plc.add(Y, 0.0, access=READ_WRITE | bits)
    plc.filter_writes(monkeypatch, judge)
    shown, reasons = [], []
    async with running(link_to(write_status=write_status)) as link:
        for value, quality in (5.0, "good"), (6.0, "uncertain"), (7.0, "bad"), (8.0, "good"):
            record = await publish(link, value, quality)
            shown.append(plc.shows(Y))
            reasons.append(bool(record.reason))
    assert (shown, reasons) == (expected, [False, expected is WITHHELD, False, False])
    if name == "asyncua":
        assert abs(plc.get(Y).SourceTimestamp - record.time) < timedelta(milliseconds=1)


@in_its_loop
async def test_without_write_status_the_wire_has_a_bare_value(plc, tmp_path):
    async with (
        SlowLine(plc.port, 0) as line,
        running(make_link(tmp_path, line.url, write_status=False)) as link,
    ):
        await publish(link, 5.25, "uncertain")
    # A DataValue starts with a bit for each field that it has, and 11 is the type Double.
    assert struct.pack("<BBd", 0b1, 11, 5.25) in line.sent


@in_its_loop
async def test_an_integer_that_drops_its_status_is_left_alone(plc, link_to, monkeypatch):
    await plc.add("ns=2;s=count", 41, TYPE.Int32)
    plc.filter_writes(monkeypatch, drop_status)
    async with running(link_to(outputs={"y": "ns=2;s=count"})) as link:
        for value, quality in (5, "good"), (None, "bad"):
            assert "takes no status" in (await publish(link, value, quality)).reason
    assert plc.shows("ns=2;s=count") == "41 Good"


@pytest.mark.parametrize("too_large", [500.0, 1e39], ids=["for-its-range", "for-its-type"])
@in_its_loop
async def test_a_refused_value_leaves_no_older_one_good(plc, link_to, monkeypatch, too_large):
    await plc.delete(Y)
    await plc.add(Y, 0.0, TYPE.Float)
    plc.filter_writes(monkeypatch, lambda w: not w.Value.to_python() < 100 and CODES.BadOutOfRange)
    shown = []
    async with running(link_to()) as link:
        for value, quality in (5.0, "good"), (too_large, "good"), (6.0, "good"), (None, "bad"):
            await publish(link, value, quality)
            shown.append(plc.shows(Y))
    assert shown == ["5.0 Good", "None Bad", "6.0 Good", "None Bad"]


@in_its_loop
async def test_an_output_on_an_array_spoils_no_other(plc, link_to):
    await plc.add("ns=2;s=array", [1.0, 2.0])
    async with running(link_to(outputs={"y": Y, "z": "ns=2;s=array"})) as link:
        await publish(link, 5.0, "uncertain", z=6.0)
    assert plc.shows(Y) == "5.0 Uncertain"


@in_its_loop
async def test_a_quality_node_is_good_only_once_its_value_is_written(plc, link_to, monkeypatch):
    def judge(write):
        written.append(value := write.Value.to_python())
        return value > 100 and CODES.BadOutOfRange

    written = []
    await plc.add(QUALITY, 2, TYPE.Int16)
    plc.filter_writes(monkeypatch, judge)
    async with running(link_to(write_status=False, outputs={"y": Y, "y_quality": QUALITY})) as link:
        for value, quality in (5.0, "good"), (6.0, "uncertain"), (500.0, "good"):
            await publish(link, value, quality)
    assert str(written) == "[5.0, 0, 1, 6.0, 500.0, 2, nan]"


@pytest.mark.parametrize(
    ("write_status", "words"),
    [(True, "1 output node.* do not declare StatusWrite"), (False, "has the status Good")],
)
@in_its_loop
async def test_a_check_explains_statuses(plc, link_to, monkeypatch, caplog, write_status, words):
    writes = count_requests(monkeypatch, plc.attributes, "write", "NodesToWrite")
    async with link_to(write_status=write_status).connected(is_check=True):
        pass
    assert (bool(re.search(words, caplog.text)), writes) == (True, [])
    assert "ns=2 is 'urn:line1' now" in caplog.text


@in_its_loop
async def test_a_server_may_refuse_the_filter(plc, link_to, monkeypatch):
    create = plc.subscriptions.create_monitored_items

    async def without_filters(params, *rest, **options):
        if params.ItemsToCreate[0].RequestedParameters.Filter:
            refused.append(status := ua.StatusCode(CODES.BadMonitoredItemFilterUnsupported))
            return [ua.MonitoredItemCreateResult(status) for _ in params.ItemsToCreate]
        return await create(params, *rest, **options)

    refused = []
    monkeypatch.setattr(plc.subscriptions, "create_monitored_items", without_filters)
    async with running(link_to()) as link:
        assert (values(link, A), len(refused)) == (["1.0"], 1)


@pytest.mark.parametrize(
    ("kind", "counts", "expected"),
    [
        ("Boolean", [1, 2, 3], [True, False, True]),
        ("SByte", [127, 128, 129], [127, 0, 1]),
        ("UInt16", [65535, 65536], [65535, 0]),
        ("UInt64", [1, 2], [1, 2]),
        ("Float", [2**24 - 1, 2**24 + 1], [2**24 - 1, 1]),
    ],
)
@in_its_loop
async def test_the_heartbeat_wraps_in_its_type(plc, link_to, kind, counts, expected):
    await plc.add(beat := "ns=2;s=beat", 0, TYPE[kind])
    shown = []
    async with running(link_to(heartbeat=beat)) as link:
        for count in *counts, None:
            await link.write_heartbeat(beat, count)
            shown.append(plc.get(beat).to_python())
    assert shown == [*expected, expected[-1]]


@pytest.mark.parametrize(("kind", "value"), [("Boolean", True), ("String", "online")])
@in_its_loop
async def test_alive_and_lab_nodes(plc, link_to, kind, value):
    alive, lab, sampled = "ns=2;s=alive", "ns=2;s=lab", datetime(2026, 1, 5, 8, tzinfo=UTC)
    await plc.add(alive, value, TYPE[kind])
    await plc.add(lab, 0.0)
    await plc.set(lab, 54.1, sampled)
    async with running(link_to(alive=alive, measured={"y": lab})) as link:
        await plc.set(lab, 54.1, sampled + timedelta(hours=1))
        await until(lambda: len(link.heard[lab]) == 2)
    start = sampled.timestamp()
    assert [each[:3] for each in link.heard[lab]] == [
        (54.1, start, True),
        (54.1, start + 3600, False),
    ]
    assert value in (link.heard[alive][0].value, link.heard[alive][0].text)
