import asyncio
import dataclasses
import datetime
import enum
import os
import resource
import socket
import threading
import uuid

import orjson
import pytest

from aiocluster._bus import link
from aiocluster._bus.codec import BULKY_BYTES, CALL, HUB, MESSAGE, PRIMARY, Decoder, encode, pack
from aiocluster._channel import control, frames
from aiocluster._errors import Failure
from aiocluster._os.descriptors import open_descriptors
from support.processes import until


@pytest.fixture
def ends():
    first, second = control.pair()
    with first, second:
        yield first, second


def test_descriptors_arrive_with_their_frame_and_are_not_inheritable(ends):
    control.send(ends[0], frames.Ready())
    control.send(ends[0], frames.Hello(7), [ends[0]])
    assert control.receive(ends[1]) == (frames.Ready(), [])
    frame, [fd] = control.receive(ends[1])
    assert (frame, os.get_inheritable(fd)) == (frames.Hello(7), False)
    os.close(fd)


def test_descriptors_that_do_not_fit_are_reported_and_not_leaked(ends):
    control.send(ends[0], frames.Serve(), [ends[0]] * 100)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(open_descriptors()) + 10, limits[1]))
    try:
        assert control.receive(ends[1]) == (frames.Serve(), None)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_last_frames_of_a_dead_peer_are_read(ends):
    control.send(ends[0], frames.Serve())  # Never read, which makes the close a reset.
    control.send(ends[1], frames.Ready())
    ends[1].close()
    assert control.receive(ends[0]) == (frames.Ready(), [])
    assert control.receive(ends[0]) is None


def test_any_traceback_fits_in_a_frame(ends):
    failure = Failure.of(ValueError("😀\udcff" * 500_000), "while loading")
    control.send(ends[0], sent := frames.Failed(failure.summary, failure.traceback))
    assert control.receive(ends[1]) == (sent, [])


async def test_frames_wait_in_order_when_the_socket_is_full(ends):
    received = []
    sender = control.Channel(ends[0], print)
    for number in range(2000):
        sender.send(frames.Hello(number))
    await asyncio.sleep(0)
    receiver = control.Channel(ends[1], lambda frame, _: received.append(frame.pid))
    await until(lambda: len(received) == 2000)
    assert received == list(range(2000))
    sender.close()
    receiver.close()


def test_every_split_of_bus_bytes_gives_the_same_messages():
    messages = [[0, 1, 0, "a", {"x": "é\n"}], [1, -1, 7, "b", None], [0, 0, 0, "", [1, [2]]]]
    data = b"".join(encode(*message) for message in messages)
    for first in range(len(data)):
        for second in range(first, len(data)):
            decoder = Decoder()
            parts = (data[:first], data[first:second], data[second:])
            assert [message for part in parts for message in decoder.feed(part)] == messages


@pytest.mark.parametrize(
    "value",
    [
        b"bytes",
        float("nan"),
        float("inf"),
        {1, 2},
        {1: 2},
        datetime.date(2020, 1, 1),
        uuid.UUID(int=1),
        enum.Enum("Colour", "RED").RED,
        dataclasses.make_dataclass("Point", [])(),
        10**30,
    ],
)
def test_value_that_json_would_change_is_refused(value):
    for data in (value, [value], {"flat": value}, {"deep": [(value,)]}, [None, [value]]):
        for padded in (data, [data, "x" * BULKY_BYTES]):
            with pytest.raises(TypeError, match="not JSON"):
                encode(0, 0, 0, "type", padded)


@pytest.mark.parametrize("text", ["nan", "-nan", "inf", "-inf"])
def test_float_that_nothing_else_refers_to_is_refused_in_bulk(text):
    with pytest.raises(TypeError, match="not JSON"):
        encode(0, 1, 0, "type", [[float(text)], "x" * BULKY_BYTES])


def test_hub_passes_bulky_data_on_unparsed_and_unchanged():
    bulk = {"text": '\t\n"é]' * BULKY_BYTES, "none": None, "huge": 1.7e308, "list": [[]]}
    messages = [
        [MESSAGE, 2, 0, "a\t", bulk],
        [MESSAGE, 2, 1, "small", [1]],
        [MESSAGE, PRIMARY, 0, "b", bulk],
        [CALL, HUB, 2, "key", ["compare_and_set", 1.5, bulk, bulk]],
        [CALL, HUB, 3, "k" * 2 * BULKY_BYTES, ["incr", None, 1]],
        [CALL, HUB, 4, "k" * 2 * BULKY_BYTES, ["lock"]],
    ]
    data = b"".join(encode(*message) for message in messages)
    for size in (1000, len(data)):
        decoder = Decoder(parses_bulk=False)
        got = [e for at in range(0, len(data), size) for e in decoder.feed(data[at : at + size])]
        assert (type(got[0][4]), type(got[3][4][-1])) == (orjson.Fragment, orjson.Fragment)
        assert (got[2], got[4:]) == (messages[2], messages[4:])
        assert Decoder().feed(b"".join(map(pack, got))) == messages
    assert Decoder().feed(data) == messages


async def test_worker_holds_a_bounded_amount_for_the_hub_and_outlives_it(monkeypatch):
    monkeypatch.setattr(link, "_MAX_UNSENT_BYTES", 1_000_000)
    monkeypatch.setattr(link, "_HUB_PATIENCE", 30)
    ours, theirs = socket.socketpair()

    def read_and_leave():
        with theirs:
            for _ in range(1000):
                theirs.recv(10_000, socket.MSG_WAITALL)

    worker, hub = link.SocketLink(ours, print), threading.Thread(target=read_and_leave)
    hub.start()
    for _ in range(10):  # One in each turn. The hub leaves halfway.
        worker.write(bytes(2_000_000))
        assert len(worker.unsent) <= 1_000_000
        await asyncio.sleep(0)
    hub.join()
    worker.close()
