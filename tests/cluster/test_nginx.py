import contextlib
import subprocess

import pytest

from aiocluster import serve
from support.client import fetch
from support.processes import until
from support.release import write_release
from support.required import require
from support.traffic import Traffic

# No retries, so that a request which we lose shows as a 502.
CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    keepalive_requests 10000000;
    upstream app {{ server 127.0.0.1:{port}; keepalive 16; }}
    server {{
        listen unix:{folder}/nginx.sock;
        location / {{
            proxy_pass http://app;
            proxy_http_version 1.1;
            proxy_next_upstream off;
            proxy_set_header Connection "";
        }}
    }}
}}
"""


@pytest.mark.parametrize("name", ["handler", "asgi"])
async def test_no_502_across_reloads_with_upstream_keep_alive(tmp_path, name):
    require("nginx")
    front = tmp_path / "nginx.sock"

    async def answers():
        with contextlib.suppress(OSError):
            return await fetch(front)

    async with serve(write_release(tmp_path, 0, name=name), port=0, workers=2) as cluster:
        (tmp_path / "nginx.conf").write_text(CONFIG.format(port=cluster.port, folder=tmp_path))
        with subprocess.Popen(
            ["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        ) as nginx:
            try:
                await until(answers)
                async with Traffic(front, busy=4, paced=8, short=2) as traffic:
                    for version in range(1, 9):
                        write_release(tmp_path, version)
                        await cluster.reload()
            finally:
                nginx.kill()
    assert (traffic.lost, len(traffic.last_sent) >= 8) == ([], True)
