"""Frames, the control socket and the settings, on input that no one thought of."""

import asyncio
import contextlib
import json

from hypothesis import given, settings
from hypothesis import strategies as st

import aiocluster
from aiocluster._channel import control, frames
from aiocluster._settings import DECLARED, Settings, read_settings
from support.client import connect

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
WORDS = [
    *"01-:,/~[]@*s ²٣\0",
    "30",
    "1e9",
    "1e999",
    ".5",
    "ms",
    "MiB",
    "off",
    "unix:",
    "fd:",
    "::1",
]
typed = st.lists(st.sampled_from(WORDS), max_size=4).map("".join)


@given(st.lists(st.tuples(values, st.sampled_from([0, 1, 2]), st.integers(-40, 40)), max_size=3))
def test_frames_of_any_size_arrive_whole_and_in_order(reports):
    sent = [
        frames.Tell("+" * max(parts * control._PART_BYTES - 30 + more, 0), value)
        for value, parts, more in reports
    ]

    async def pass_on():
        received, ends = asyncio.Queue(), control.pair()
        sender = control.Channel(ends[0], None)
        receiver = control.Channel(ends[1], lambda frame, _: received.put_nowait(frame))
        with contextlib.closing(sender), contextlib.closing(receiver):
            for frame in sent:
                sender.send(frame)
            return [await received.get() for _ in sent]

    assert asyncio.run(pass_on()) == sent


@settings(max_examples=max(settings().max_examples, 1000))
@given(st.sampled_from(list(DECLARED)), typed | values | st.binary(max_size=4))
def test_a_setting_is_refused_by_name_or_survives_the_way_to_a_template(name, value):
    try:
        parsed = read_settings({name: value})
    except aiocluster.SettingsError as error:
        assert name in str(error)
        return
    passed = json.loads(json.dumps({name: getattr(parsed, name) for name in DECLARED}))
    assert Settings(**passed) == parsed and Settings(**passed).addresses == parsed.addresses


def test_control_socket_answers_any_line(tmp_path, caplog):
    fields = dict.fromkeys(("type", "data", "to", "timeout"), values)
    orders = st.fixed_dictionaries(
        {"command": st.sampled_from(["status", "scale", "send", "gather"]) | values},
        optional=fields | {"workers": values.filter(lambda v: not str(v).strip()[:1].isdigit())},
    )

    async def talk(line):
        async with connect(tmp_path / "control") as client:
            client.send(line + b"\n")
            return json.loads((await client.rest()).splitlines()[-1])

    @given(orders.map(lambda order: json.dumps(order).encode()) | st.binary())
    def check(line):
        assert runner.run(talk(line)).keys() & {"result", "error"}
        assert "Traceback" not in caplog.text

    async def start():
        cluster = aiocluster.serve(None, bind=[], workers=1, control=str(tmp_path / "control"))
        await cluster.ready()
        return cluster

    with asyncio.Runner() as runner:
        cluster = runner.run(start())
        try:
            check()
        finally:
            runner.run(cluster.stop())
