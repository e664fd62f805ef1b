"""The admin address, the merged metrics, and `top`."""

import asyncio
import contextlib
import os
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from aiocluster import ListenError, WorkerExited, serve
from aiocluster._primary import metrics
from support.client import connect, fetch, request
from support.processes import descriptor_count, until
from support.program import OPERATED, RUN
from support.terminal import Terminal

APP = f"{OPERATED}:handler"
BOOKS = 'orders_total{kind="book"}'


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """On a busy machine, a scrape would otherwise go on without a worker that is only slow."""
    monkeypatch.setattr(metrics, "ANSWER_WITHIN", 20)


def parse(text):
    families = list(text_string_to_metric_families(text))
    assert len({family.name for family in families}) == len(families)
    lines = [line.rpartition(" ") for line in text.splitlines() if line[0] != "#"]
    assert len({series for series, _, _ in lines}) == len(lines)
    return {series: float(value) for series, _, value in lines}


async def admin_of(cluster):
    return int((await cluster.status())["admin"].rpartition(":")[2])


async def scrape(port, path="/metrics"):
    return parse((await fetch(port, path)).body.decode())


async def test_requests_and_the_apps_own_metrics_are_merged():
    async with serve(APP, port=0, workers=2, admin=0, policy="round-robin") as cluster:
        for path in ["/order"] * 6 + ["/missing", "/raise?text=", "/sleep?0.03"]:
            await fetch(cluster.port, path)
        async with connect(cluster.port) as client:
            client.send(b"nonsense\r\n\r\n")
            await client.rest()
        await cluster.state.incr("key")
        found = await scrape(await admin_of(cluster))
        classes = [found[f'aiocluster_requests_total{{status="{n}xx"}}'] for n in (2, 3, 4, 5)]
        assert classes == [7, 0, 2, 1]
        duration = "aiocluster_request_duration_seconds"
        assert found[f'{duration}_bucket{{le="0.025"}}'] < found[f"{duration}_count"] == 10
        assert found[BOOKS] == found['prices_bucket{le="10.0"}'] == found["prices_sum"] / 5 == 6
        assert {series for series in found if "mood" in series} == {
            'mood{worker="0"}',
            'mood{worker="1"}',
        }
        assert found['aiocluster_workers{state="serving"}'] == 2
        assert found["aiocluster_bus_frames_total"] > 0
        assert not [series for series in found if "_created" in series]
        for path in ("/metrics", "/metrics-from-a-thread"):
            assert (await scrape(cluster.port, path)).keys() == found.keys()


async def test_counter_never_falls_across_reloads_and_ends_exact():
    async with serve(APP, port=0, workers=2, admin=0) as cluster:
        admin, seen, sent = await admin_of(cluster), [], 0

        async def reload_thrice():
            for _ in range(3):
                await cluster.reload()

        reloads = asyncio.create_task(reload_thrice())
        async with connect(cluster.port) as client:
            while not reloads.done() or len(cluster._primary.workers) > 2:
                for _ in range(10):
                    sent += (await client.ask("/order")).status == 200
                seen.append(((await scrape(admin)).get(BOOKS, 0), sent))
        await reloads
        assert seen == sorted(seen) and all(count <= sent for count, sent in seen)
        found = await scrape(admin)
        assert found[BOOKS] == found['aiocluster_requests_total{status="2xx"}'] == sent
        assert found['aiocluster_reloads_total{outcome="finished"}'] == 3
        assert found['aiocluster_restarts_total{reason="reload"}'] == 6


async def test_scrape_answers_while_a_worker_is_blocked_and_after_it_is_killed(monkeypatch):
    async with serve(APP, port=0, workers=1, admin=0) as cluster, connect(cluster.port) as client:
        admin = await admin_of(cluster)
        await client.ask("/order")
        assert (await scrape(admin))[BOOKS] == 1
        monkeypatch.setattr(metrics, "ANSWER_WITHIN", 0.1)
        client.send(request("/gil"))

        async def lag_shows():
            return (await scrape(admin))['aiocluster_loop_lag_seconds{worker="0"}'] > 0.5

        await until(lag_shows)
        assert (await scrape(admin))[BOOKS] == 1
        with cluster.events(WorkerExited) as exits:
            cluster.workers[1].kill()
            await anext(exits)
        found = await scrape(admin)
        assert found[BOOKS] == found['aiocluster_restarts_total{reason="crash"}'] == 1


@pytest.mark.timeout(240)
async def test_five_hundred_recycles_add_no_series_and_no_file(tmp_path):
    async with serve(APP, port=0, workers=1, max_requests=1) as cluster:

        async def recycle():
            with cluster.events(WorkerExited) as exits:
                await fetch(cluster.port, "/order")
                await anext(exits)

        async def footprint():
            series = parse(await cluster.metrics()).keys()
            return series, descriptor_count(os.getpid()), os.listdir(os.environ["TMPDIR"])

        await recycle()
        before = await footprint()
        for _ in range(499):
            await recycle()
        assert await footprint() == before
        assert parse(await cluster.metrics())[BOOKS] == 500


async def test_awkward_labels_and_collectors_spoil_nothing_else():
    async with serve(APP, port=0, workers=1) as cluster:
        await fetch(cluster.port, "/awkward")
        found = parse(await cluster.metrics())
        assert (found[r'orders_total{kind="caf\\udce9"}'], found['last{worker="0"}']) == (1, 5)


async def test_replacement_counts_requests_from_before_its_first_scrape(tmp_path):
    (tmp_path / "bare.py").write_text(
        "import aiocluster\nfrom aiohttp import web\n"
        "async def handler(request):\n"
        "    return web.Response(text=await aiocluster.metrics() if request.query else '')\n"
    )
    async with serve(f"{tmp_path}/bare.py:handler", port=0, workers=1) as cluster:
        await cluster.metrics()
        await cluster.restart()
        for _ in range(3):
            await fetch(cluster.port)
        found = parse((await fetch(cluster.port, "/?scrape")).body.decode())
        assert found['aiocluster_requests_total{status="2xx"}'] == 3


async def test_reports_larger_than_a_frame():
    async with serve(APP, port=0, workers=1) as cluster:
        await fetch(cluster.port, "/many")
        await cluster.restart()
        await until(lambda: len(cluster._primary.workers) == 1)
        found = await scrape(cluster.port)
        assert sum(value for series, value in found.items() if "orders_total" in series) == 5000


async def test_bad_and_slow_clients_cannot_keep_probes_out(caplog):
    async with serve(APP, port=0, workers=1, admin="127.0.0.1:0") as cluster:
        admin, before = await admin_of(cluster), descriptor_count(os.getpid())
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(200):
                (await stack.enter_async_context(connect(admin))).send(b"GET /liv")
            for raw, status in (
                (request("/livez"), 200),
                (request("/readyz?verbose"), 200),
                (request("/reload"), 404),
                (request("/metrics", "POST", b"x" * 100_000), 405),
                (b"\x16\x03\r\n\r\n", 400),
                (b"x" * 100_000, 431),
            ):
                async with connect(admin) as client:
                    client.send(raw)
                    assert (await client.response()).status == status
            assert descriptor_count(os.getpid()) < before + 200 + 100  # Ours, and its few.
        with pytest.raises(ListenError, match=f"Cannot listen on 127.0.0.1:{admin}"):
            async with serve(APP, port=0, admin=admin):
                pass
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(("columns", "shows_pid"), [(40, False), (120, True)])
async def test_top_fits_its_terminal(launch, tmp_path, columns, shows_pid):
    program = await launch(*RUN, APP, "--port=0", "--workers=2")
    await program.serving()
    async with Terminal(["-m", "aiocluster", "top"], tmp_path, columns) as terminal:
        await terminal.says("Worker . is serving")
        terminal.type("q")
        assert await asyncio.to_thread(terminal.process.wait, 20) == 0
        view = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", terminal.output).splitlines()[1:]
        [titles] = {line for line in view if "STATE" in line}
        assert {"REQ/S", "LAG", "CPU"} <= set(titles.split()) and "…" not in titles
        assert len(titles) <= columns
        assert (str(program.workers[0]) in "".join(view)) == shows_pid


async def test_top_prints_one_view_into_a_pipe(launch):
    await (await launch(*RUN, APP, "--port=0", "--workers=1")).serving()
    top = await launch("-m", "aiocluster", "top")
    assert await top.exit_code() == 0
    assert "REQ/S" in top.output and "\x1b" not in top.output
