"""Every setting, declared once. Its keyword, flag and variable all come from here."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from .._errors import SettingsError
from . import values
from .values import choice, integer, positive_seconds, seconds, unless

MAX_WORKERS = 1024

USUAL_VARIABLES = {"workers": "WEB_CONCURRENCY", "trusted_proxies": "FORWARDED_ALLOW_IPS"}
_NEEDS = {"keyfile": "certfile", "client_ca": "certfile", "client_cert": "client_ca"}
_OFF = "off 0 0s false no none"
_POLICY = choice("balanced", "shared", "round-robin", "sticky")
_LEVEL = choice("debug", "info", "warning", "error", "critical")
# Kubernetes sets these in each pod, if a Service happens to be named aiocluster or begins so.
_SERVICE_LINK = re.compile(
    r"\w+_SERVICE_(HOST|PORT)\w*=.*|\w+_PORT_\d+_\w+=.*|\w+_PORT=(tcp|udp)://.*"
)
_SURGE = unless("auto", integer(1, MAX_WORKERS))


def _setting(default: object, parse: Callable[[object], object], help: str, more: str = "") -> Any:
    """`more` is Markdown, for the reference page alone."""
    return field(default=default, metadata={"parse": parse, "help": help, "more": more})


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = _setting(
        "127.0.0.1",
        values.host,
        "The address to listen on.",
        "A name is listened on at each of its addresses. `::` takes IPv4 too, unless the same "
        "port is also bound for IPv4.",
    )
    port: int = _setting(8000, values.port, "The port to listen on; 0 picks a free one.")
    bind: str | Sequence[str] | None = _setting(
        None,
        values.addresses,
        "Instead of host and port, any number of host:port, [::1]:port, unix:PATH or fd:N.",
        "The flag can be repeated. A stale Unix socket file is replaced, and a live one is not.",
    )
    socket_mode: int | None = _setting(
        None, values.file_mode, "The permissions of a Unix socket's file, in octal."
    )
    workers: int | None = _setting(
        None,
        unless("auto", integer(1, MAX_WORKERS)),
        "How many workers to run. By default, one for each usable core.",
        "That is the lesser of the CPU affinity and the cgroup quota, rounded up, and at most 8"
        " in a container with no quota. At most 1,024.",
    )
    policy: str = _setting(
        "balanced",
        lambda value: _POLICY(str(value).strip().replace("_", "-").replace(" ", "-")),
        "How connections reach the workers: balanced, shared, round-robin or sticky.",
        "See [policies](policies.md).",
    )
    interface: str | None = _setting(
        None,
        unless("auto", choice("aiohttp", "asgi", "streams")),
        "How to call the app. By default, its type or signature tells.",
        "It is `aiohttp`, `asgi` or `streams`.",
    )
    certfile: str | os.PathLike[str] | None = _setting(
        None,
        values.path,
        "Serve TLS with this PEM certificate chain. A reload reads it again.",
        "See [TLS](engines.md#tls).",
    )
    keyfile: str | os.PathLike[str] | None = _setting(
        None, values.path, "The certificate's private key, if that is not in certfile."
    )
    client_ca: str | os.PathLike[str] | None = _setting(
        None, values.path, "Ask clients for a certificate that one of these authorities signed."
    )
    client_cert: str = _setting(
        "required",
        choice("required", "optional"),
        "With client_ca, whether a client must have a certificate.",
        "It is `required` or `optional`.",
    )
    trusted_proxies: str | Sequence[str] | None = _setting(
        None,
        values.networks,
        "Whose X-Forwarded-For and -Proto count: addresses, networks, unix or *.",
        "See [proxies](engines.md#behind-a-proxy).",
    )
    root_path: str | None = _setting(
        None, values.path_prefix, "For ASGI: the prefix that a proxy has taken off each path."
    )
    pathsend: bool = _setting(
        False,
        values.boolean,
        "For ASGI: offer to send files for the app, which is several times as fast.",
        "See [files](engines.md#files).",
    )
    preload: bool | None = _setting(
        None,
        unless("auto", values.boolean),
        "Whether to load the app once, before forking. By default, when that is safe.",
        "See [preloading](guide.md#preloading).",
    )
    surge: int | None = _setting(
        None,
        lambda value: MAX_WORKERS if str(value).strip().lower() == "all" else _SURGE(value),
        "How many new workers a reload runs beside the old. By default, all that memory allows.",
        "It is a number, or `all`.",
    )
    ready_timeout: float = _setting(
        60.0, positive_seconds, "Seconds for the app to load, and for a worker to start."
    )
    stop_timeout: float = _setting(
        20.0, seconds, "Seconds for work in flight at a stop.", "It includes `stop_delay`."
    )
    retire_timeout: float = _setting(
        300.0, seconds, "Seconds for work in flight when a worker is replaced."
    )
    kill_timeout: float = _setting(
        5.0, positive_seconds, "Seconds from cancelling what is left of that work to SIGKILL."
    )
    linger_timeout: float = _setting(
        30.0, seconds, "Seconds that a drain waits for streams and idle TLS connections."
    )
    stop_delay: float | None = _setting(
        None,
        unless("auto", seconds),
        "Seconds to serve on after SIGTERM, with /readyz failing. By default 0, or 5 under "
        "Kubernetes.",
    )
    hang_timeout: float | None = _setting(
        30.0,
        unless(_OFF, positive_seconds),
        "Seconds that a worker's event loop may be blocked before the worker is killed.",
        "0 or `off` turns that off.",
    )
    keepalive_timeout: float = _setting(
        75.0, positive_seconds, "Seconds that an idle connection stays open."
    )
    header_timeout: float = _setting(
        30.0, positive_seconds, "Seconds for a whole request head, or a TLS handshake."
    )
    body_timeout: float = _setting(
        60.0, positive_seconds, "Seconds without progress in reading or writing a body."
    )
    max_requests: int | None = _setting(
        None,
        unless(_OFF, integer(1, 10**15)),
        "Replace a worker after this many requests.",
        "See [recycling](deploying.md#recycling). 0 is off.",
    )
    max_memory: int | None = _setting(
        None, unless(_OFF, values.size), "Replace a worker whose own memory grows past this size."
    )
    max_age: float | None = _setting(
        None, unless(_OFF, positive_seconds), "Replace a worker after this many seconds."
    )
    state_limit: int | None = _setting(
        None,
        unless("auto", values.size),
        "The most memory that the shared state may take. By default 512 MiB, or a quarter of the "
        "memory that the primary may use if that is less.",
    )
    redis: str | None = _setting(
        None,
        values.redis_url,
        "Share state, locks and broadcasts between hosts through this URL.",
        "See [Redis](redis.md). It needs `name`.",
    )
    offload_workers: int = _setting(
        2, integer(1, 256), "The most helper processes that each worker starts for offload()."
    )
    watch: bool | str | Sequence[str] | None = _setting(
        None,
        values.switch_or_paths,
        "Reload when Python files change: in the app's directory, or under these paths.",
        "See [watch mode](deploying.md#watch-mode).",
    )
    name: str | None = _setting(
        None, values.name, "What commands call it by, and what prefixes its keys in Redis."
    )
    control: bool | str | None = _setting(
        None,
        values.switch_or_path,
        "The path of the control socket, or false for none.",
        "It is on, except in the `async with` form.",
    )
    admin: str | int | None = _setting(
        None,
        unless("off false no none", values.address_or_port),
        "Where the primary answers /livez, /readyz and /metrics. A bare port is on 127.0.0.1.",
        "See [operations](operations.md#probes-and-metrics).",
    )
    access_log: bool = _setting(False, values.boolean, "Whether to log each HTTP request.")
    log_format: str = _setting(
        "text",
        choice("text", "json"),
        "How records are written, if the app has no handler.",
        "It is `text` or `json`.",
    )
    log_level: str = _setting(
        "info",
        lambda value: _LEVEL("warning" if str(value).strip().lower() == "warn" else value),
        "The lowest level that is logged.",
    )

    @property
    def stop_delay_here(self) -> float:
        if self.stop_delay is not None:
            return self.stop_delay
        # It sends SIGTERM and takes the pod out of service at once, and the second takes a while.
        return min(5.0, self.stop_timeout / 2) if "KUBERNETES_SERVICE_HOST" in os.environ else 0.0

    @property
    def addresses(self) -> list[values.Address]:
        if self.bind is None:
            return [values.Address("tcp", self.host, self.port)]
        return [values.address(text) for text in values.addresses(self.bind)]


DECLARED = {setting.name: setting for setting in fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"AIOCLUSTER_{name.upper()}"


def read_settings(given: Mapping[str, object], spell: Callable[[str], str] = str) -> Settings:
    """Settings from keywords or flags, as `spell` names them, over those of the environment."""
    explicit = _read({spell(name): value for name, value in given.items()}, spell)
    variables = {
        name: value
        for name, value in os.environ.items()
        if value.strip() and not _SERVICE_LINK.fullmatch(f"{name}={value}")
    }
    ambient = _read(
        {
            name: value
            for name, value in variables.items()
            if name.startswith(variable("")) and name not in map(variable, explicit)
        },
        variable,
    )
    for name, usual in USUAL_VARIABLES.items():
        if name not in explicit | ambient and usual in variables:
            ambient[name] = parse_setting(name, variables[usual], usual)
    if explicit.keys() & {"host", "port"}:
        ambient.pop("bind", None)
    settings = Settings(**ambient | explicit)
    if settings.redis and not settings.name:
        raise SettingsError(
            f"{spell('redis')} needs {spell('name')}, which prefixes every key. "
            "Give the same one to each cluster that should share state."
        )
    if settings.stop_delay and settings.stop_delay >= settings.stop_timeout:
        raise SettingsError(
            f"{spell('stop_timeout')} includes {spell('stop_delay')}, so it must be longer than "
            f"{settings.stop_delay:g} s."
        )
    for name, needed in _NEEDS.items():
        if name in ambient | explicit and not getattr(settings, needed):
            raise SettingsError(f"{spell(name)} needs {spell(needed)}.")
    return settings


def parse_setting(name: str, value: object, source: str) -> Any:
    try:
        return DECLARED[name].metadata["parse"](value)
    except ValueError as error:
        shown = re.sub(r"(?<=:)[^:/@]+(?=@)", "***", repr(value))  # A URL's password.
        raise SettingsError(f"{source} cannot be {shown}: give {error}.") from None


def parse_worker_count(value: object) -> int:
    try:
        return integer(1, MAX_WORKERS)(value)
    except ValueError as error:
        raise SettingsError(f"Cannot scale to {value!r:.40} workers: give {error}.") from None


def _read(given: Mapping[str, object], spell: Callable[[str], str]) -> dict[str, Any]:
    names = {spell(name): name for name in DECLARED}
    parsed = {}
    for source, value in given.items():
        if source not in names:
            raise unknown_setting(source, list(names))
        if value is not None:
            parsed[names[source]] = parse_setting(names[source], value, source)
    if "bind" in parsed and parsed.keys() & {"host", "port"}:
        raise SettingsError(
            f"{spell('bind')} takes the place of {spell('host')} and {spell('port')}: "
            "give one or the other."
        )
    return parsed


def unknown_setting(name: str, known: Sequence[str]) -> SettingsError:
    from difflib import get_close_matches

    [nearest] = get_close_matches(name, known, n=1, cutoff=0)
    return SettingsError(f"There is no setting {name!r}. Did you mean {nearest}?")
