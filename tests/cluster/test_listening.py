import asyncio
import os
import socket
import stat

import pytest

from aiocluster import ListenError, WorkerReady, serve
from support.client import fetch
from support.program import SAMPLE

APP = f"{SAMPLE}:app"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


async def crash_all(cluster):
    with cluster.events(WorkerReady) as ready:
        victims = list(cluster.workers.values())
        for worker in victims:
            worker.kill()
        for _ in victims:
            await anext(ready)


async def test_port_and_socket_file_outlive_workers(tmp_path):
    path = tmp_path / "app.sock"
    async with serve(
        APP, bind=["127.0.0.1:0", f"unix:{path}"], socket_mode="660", workers=2
    ) as cluster:
        port, inode = cluster.port, path.stat().st_ino
        await crash_all(cluster)
        assert cluster.addresses == [f"127.0.0.1:{port}", f"unix:{path}"]
        assert (path.stat().st_ino, stat.S_IMODE(path.stat().st_mode)) == (inode, 0o660)
        assert (await fetch(port)).status == (await fetch(path)).status == 200
    assert not path.exists()


async def test_stale_socket_file_is_replaced_and_a_live_one_is_not(tmp_path):
    path = tmp_path / "app.sock"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    async with serve(APP, bind=f"unix:{path}", workers=1):
        with pytest.raises(ListenError, match="already in use"):
            await serve(APP, bind=f"unix:{path}").ready()
        assert (await fetch(path)).status == 200


async def test_other_file_is_never_replaced(tmp_path):
    (path := tmp_path / "data").write_text("precious")
    with pytest.raises(ListenError, match="not a socket"):
        await serve(APP, bind=["127.0.0.1:0", f"unix:{tmp_path}/ok", f"unix:{path}"]).ready()
    assert os.listdir(tmp_path) == ["data"]
    assert path.read_text() == "precious"


@pytest.mark.skipif(not has_ipv6(), reason="This machine has no IPv6.")
@pytest.mark.parametrize("workers", [1, 4])
async def test_any_ipv6_address_takes_ipv4_too(workers):
    async with serve(APP, host="::", port=0, workers=workers) as cluster:
        assert cluster.url == f"http://[::1]:{cluster.port}"
        for host in ("::1", "127.0.0.1"):
            assert (await fetch(cluster.port, host=host)).status == 200


async def test_host_name_is_resolved():
    async with serve(APP, host="localhost", port=0, workers=1) as cluster:
        assert (await fetch(cluster.port, host="localhost")).status == 200


async def test_inherited_socket_is_served_and_left_open():
    with socket.create_server(("127.0.0.1", 0)) as sock, socket.socket() as idle:
        async with serve(APP, bind=f"fd:{sock.fileno()}", workers=1) as cluster:
            assert (await fetch(cluster.port)).status == 200
        assert sock.getsockname()[1] == cluster.port
        with pytest.raises(ListenError, match="not a listening socket"):
            await serve(APP, bind=f"fd:{idle.fileno()}").ready()


async def test_burst_of_connections_is_served():
    async with serve(APP, port=0, workers=2) as cluster:
        answers = await asyncio.gather(*(fetch(cluster.port) for _ in range(400)))
        assert {answer.status for answer in answers} == {200}
