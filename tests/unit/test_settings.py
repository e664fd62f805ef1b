import inspect
import runpy
from datetime import timedelta
from pathlib import Path

import pytest

import aiocluster
from aiocluster._settings import DECLARED, flag, read_settings
from aiocluster._settings.values import Address


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *(
            ("stop_timeout", t, 90)
            for t in (90, "90", " 90s ", "1.5M", "1.5 min", timedelta(seconds=90))
        ),
        ("stop_timeout", "250ms", 0.25),
        *(("max_memory", size, 2**29) for size in (2**29, "512M", "512 MiB", "512mb", "0.5G")),
        *(("max_requests", off, None) for off in (0, "0", "Off", False)),
        ("max_requests", "10_000", 10_000),
        ("control", "off", False),
        ("port", " 80 ", 80),
        ("workers", "Auto", None),
        *(("preload", word, True) for word in (True, "True", "YES", "1", "on")),
        ("preload", "no", False),
        ("host", "[::1]", "::1"),
        ("log_level", "DEBUG", "debug"),
        *(("policy", name, "round-robin") for name in ("Round-Robin ", "round_robin")),
        *(("admin", port, "127.0.0.1:9000") for port in (9000, " 9000", "127.0.0.1:9000")),
        *(("hang_timeout", off, None) for off in ("OFF", "0s")),
        ("log_level", "WARN", "warning"),
        *(("socket_mode", mode, 0o660) for mode in (0o660, "660", "0660", "0o660")),
    ],
)
def test_values_are_read_as_people_type_them(name, typed, value):
    assert getattr(read_settings({name: typed}), name) == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *(("port", value) for value in (-1, 65536, "http", 1.5, True, "")),
        *(("workers", value) for value in (0, 10**6, "many")),
        *(
            ("stop_timeout", value)
            for value in (-1, "soon", "5 parsecs", float("nan"), float("inf"))
        ),
        *(("bind", value) for value in ("8000", "::1:80", "unix:", "fd:x", "a:b", ["a:1", 2])),
        ("header_timeout", 0),
        ("host", "localhost:80"),
        ("socket_mode", 660),
        ("preload", "maybe"),
        ("admin", True),
    ],
)
def test_wrong_value_names_its_source(name, typed):
    with pytest.raises(aiocluster.SettingsError, match=f"^{flag(name)} cannot be .*: give "):
        read_settings({name: typed}, flag)


def test_addresses():
    assert read_settings({"bind": "a:1, [::1]:2,unix:/x y,fd:3,http://b:4/,:5"}).addresses == [
        Address("tcp", "a", 1),
        Address("tcp", "::1", 2),
        Address("unix", "/x y", 0),
        Address("fd", "", 3),
        Address("tcp", "b", 4),
        Address("tcp", "0.0.0.0", 5),
    ]


def test_variables_yield_to_keywords(monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "3")
    monkeypatch.setenv("AIOCLUSTER_WORKERS", " ")
    assert read_settings({}).workers == 3
    monkeypatch.setenv("AIOCLUSTER_WORKERS", "4")
    assert (read_settings({}).workers, read_settings({"workers": 5}).workers) == (4, 5)
    monkeypatch.setenv("AIOCLUSTER_BIND", "unix:a")
    assert read_settings({}).addresses == [Address("unix", "a", 0)]
    assert read_settings({"port": 1}).addresses == [Address("tcp", "127.0.0.1", 1)]


def test_variables_of_a_kubernetes_service_with_our_name_are_not_settings(monkeypatch):
    for ending, value in (
        ("SERVICE_HOST", "10.0.0.1"),
        ("PORT", "tcp://10.0.0.1:80"),
        ("PORT_80_TCP_PORT", "80"),
    ):
        monkeypatch.setenv(f"AIOCLUSTER_{ending}", value)
    assert read_settings({}).port == 8000


def test_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("AIOCLUSTER_PORT", "eighty")
    with pytest.raises(aiocluster.SettingsError, match="AIOCLUSTER_PORT cannot be 'eighty'"):
        read_settings({})
    monkeypatch.setenv("AIOCLUSTER_WORKER", "2")
    with pytest.raises(aiocluster.SettingsError, match="Did you mean AIOCLUSTER_WORKERS"):
        read_settings({"port": 1})


def test_every_setting_and_public_name_is_documented():
    docs = Path(__file__).parents[2] / "docs"
    page = runpy.run_path(docs / "make_settings.py")["page"]()
    assert page == (docs / "settings.md").read_text(), "Run `make docs`."
    assert not [name for name in DECLARED if f"| `{name}` |" not in page]
    assert not [name for name in aiocluster.__all__ if name not in (docs / "api.md").read_text()]


def test_package_exports_nothing_by_accident():
    public = {name: getattr(aiocluster, name) for name in aiocluster.__all__}
    assert {name for name in vars(aiocluster) if name[0] != "_"} - {"testing"} == public.keys()
    assert not any(map(inspect.ismodule, public.values()))
