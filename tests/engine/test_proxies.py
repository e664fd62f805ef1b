import pytest
from aiohttp import web

from aiocluster._engines.proxies import Proxies
from aiocluster._settings import read_settings


@pytest.fixture(params=["aiohttp", "asgi"])
def engine(request):
    return request.param


async def whoami(request):
    clone = request.clone()
    assert (clone.remote, clone.scheme) == (request.remote, request.scheme)
    return web.Response(text=f"{request.remote} {request.scheme}")


@pytest.mark.parametrize(
    ("trusted", "chains", "seen"),
    [
        (None, ["192.0.2.1"], "127.0.0.1 http"),
        ("10.0.0.1, unix", ["192.0.2.1"], "127.0.0.1 http"),
        ("127.0.0.1", ["192.0.2.1"], "192.0.2.1 https"),
        ("127.0.0.1", ["192.0.2.66, 192.0.2.1:4711"], "192.0.2.1 https"),
        (
            "127.0.0.0/8,10.0.0.0/8",
            ["192.0.2.66", "[2001:db8::1]:80, 10.1.1.1"],
            "2001:db8::1 https",
        ),
        ("*", ["192.0.2.66, 192.0.2.1"], "192.0.2.1 https"),
        ("127.0.0.1", ["192.0.2.66, <b>"], "127.0.0.1 https"),
        ("127.0.0.1", ["::1%<b>"], "127.0.0.1 https"),
    ],
)
async def test_forwarded_headers_count_only_from_trusted_peers(
    start, caplog, trusted, chains, seen
):
    trusted = read_settings({"trusted_proxies": trusted}).trusted_proxies
    client = await (await start(whoami, trusted_proxies=trusted)).connect()
    headers = ["X-Forwarded-Proto: HTTPS", *(f"X-Forwarded-For: {chain}" for chain in chains)]
    for _ in range(2):
        assert (await client.ask(headers=headers)).body.decode() == seen
    assert (await client.ask()).body == b"127.0.0.1 http"  # A proxy reuses it for other clients.
    assert caplog.text.count("set trusted_proxies=127.0.0.1") == seen.endswith("http")


async def test_unix_peer_is_trusted_without_trusting_everyone(start, monkeypatch):
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", "unix")
    server = await start(whoami, trusted_proxies=read_settings({}).trusted_proxies)
    headers = ["X-Forwarded-For: 192.0.2.1"]
    assert (await (await server.pair())[0].ask(headers=headers)).body == b"192.0.2.1 http"
    assert (await (await server.connect()).ask(headers=headers)).body == b"127.0.0.1 http"


def test_remedy_for_an_ipv4_proxy_works_on_a_listener_for_both(caplog):
    question = ("::ffff:10.0.0.1", 1, 0, 0), "1.2.3.4", ""
    assert Proxies([]).resolve(*question) == (None, None)
    assert "trusted_proxies=10.0.0.1." in caplog.text
    assert Proxies(["10.0.0.1"]).resolve(*question) == ("1.2.3.4", None)
