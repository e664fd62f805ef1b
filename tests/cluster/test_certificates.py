"""TLS in a real cluster: its files, and renewing them."""

import asyncio
import subprocess

import pytest

from aiocluster import ReloadError, SettingsError, serve
from support.certificates import TRUSTING, write_certificate
from support.client import connect
from support.program import POLICIES
from support.release import write_release
from support.traffic import Traffic


async def name_served(cluster):
    async with connect(cluster.port, ssl=TRUSTING) as client:
        return dict(client.writer.get_extra_info("peercert")["subject"][-1])["commonName"]


@pytest.mark.parametrize(
    ("name", "policy"), list(zip(["handler", "asgi"] * 2, POLICIES, strict=True))
)
async def test_renewal_under_load_and_a_key_that_does_not_match(tmp_path, name, policy):
    app = write_release(tmp_path, 1, name=name)
    async with serve(
        app, port=0, workers=2, policy=policy, **write_certificate(tmp_path)
    ) as cluster:
        assert cluster.url.startswith("https://")
        clients = {"busy": 4, "paced": 4, "short": 2, "uploads": 2}
        async with Traffic(cluster.port, ssl=TRUSTING, **clients) as traffic:
            for renewal in ("second", "third"):
                old_key = (tmp_path / "key.pem").read_bytes()
                write_certificate(tmp_path, renewal)
                await cluster.reload()
                assert await name_served(cluster) == renewal
            (tmp_path / "key.pem").write_bytes(old_key)
            with pytest.raises(ReloadError, match=r"key\.pem' does not match the certificate"):
                await cluster.reload()
            await cluster.restart()  # New workers need not read the files.
            assert await name_served(cluster) == "third"
        assert traffic.lost == []


async def test_files_that_cannot_be_used_are_named(tmp_path):
    good = write_certificate(tmp_path)
    (tmp_path / "junk").write_text("junk")
    encrypt = ["openssl", "pkey", "-aes256", "-passout", "pass:secret", "-in", good["keyfile"]]
    (tmp_path / "locked").write_bytes(subprocess.check_output(encrypt))
    for settings, message in (
        (good | {"keyfile": tmp_path / "none"}, "Cannot read keyfile .*none': No such file"),
        (good | {"certfile": tmp_path / "junk"}, "junk'.* is not PEM"),
        (good | {"keyfile": None}, "one is missing"),
        (good | {"keyfile": tmp_path / "locked"}, "locked' is encrypted"),
        (good | {"client_ca": tmp_path / "junk"}, "junk' holds no PEM certificate"),
        (good | {"certfile": None}, "keyfile needs certfile"),
        (good | {"client_cert": "required"}, "client_cert needs client_ca"),
    ):
        with pytest.raises(SettingsError, match=message):
            serve("app:app", **settings)


async def shout(reader, writer):
    writer.write(writer.get_extra_info("ssl_object").version().encode() + b"\n")
    while (line := await reader.readline()) != b"end\n":
        writer.write(line.upper())
        await writer.drain()


async def test_streams(tmp_path, capfd):
    settings = write_certificate(tmp_path)
    async with serve(shout, port=0, workers=1, header_timeout=1, **settings) as cluster:
        async with connect(cluster.port) as silent, connect(cluster.port, ssl=TRUSTING) as client:
            assert await client.reader.readline() == b"TLSv1.3\n"
            assert await silent.rest() == b""  # The handshake's timeout, which spares the other.
            await asyncio.sleep(0.1)
            client.send(b"hello\n" * 50_000 + b"end\n")
            assert await client.rest() == b"HELLO\n" * 50_000
    assert "Traceback" not in capfd.readouterr().err
