"""Who the client really is, when a proxy that we trust says so."""

import contextlib
import functools
from collections.abc import Sequence
from ipaddress import ip_address, ip_network
from typing import Any

from .._log import log

_SECURE = {"http": False, "ws": False, "https": True, "wss": True}


class Proxies:
    def __init__(self, trusted: Sequence[str]) -> None:
        self.worth_looking = True  # False once no forwarded header can change or log anything.
        self._trusted = trusted
        self._networks = [ip_network(text) for text in trusted if text not in ("*", "unix")]
        self._warned = False
        self._is_proxy = functools.lru_cache(1024)(self._is_in_networks)

    def resolve(self, peer: Any, chain: str, schemes: str) -> tuple[str | None, bool | None]:
        """From X-Forwarded-For and -Proto: the client's address, and whether it used TLS."""
        source = _unmapped(peer[0]) if isinstance(peer, tuple) else "unix"
        if not ("*" in self._trusted or self._is_proxy(source)):
            self._warn(source)
            return None, None
        # Each proxy appends its own peer. Left of the first stranger, a client wrote it.
        client = None
        for hop in reversed(chain.split(",")):
            if (address := _address_in(hop.strip())) is None:
                break
            client = address
            if not self._is_proxy(address):
                break
        return client, _SECURE.get(schemes.rpartition(",")[2].strip().lower())

    def _is_in_networks(self, text: str) -> bool:
        if text == "unix":
            return text in self._trusted
        address = ip_address(text)
        return any(address in network for network in self._networks)

    def _warn(self, source: str) -> None:
        if not self._warned:
            log.warning(
                "Ignoring X-Forwarded headers from %s. If it is a proxy, set trusted_proxies=%s.",
                source,
                source,
            )
        self._warned = True
        self.worth_looking = bool(self._trusted)


def _unmapped(address: str) -> str:
    """A listener on "::" shows an IPv4 client as ::ffff:10.0.0.1."""
    return address.removeprefix("::ffff:") if "." in address else address


def _address_in(hop: str) -> str | None:
    """Some proxies add a port. A zone could hold any text, so it is no address to us."""
    if hop.startswith("["):
        hop = hop[1:].partition("]")[0]
    elif hop.count(":") == 1:
        hop = hop.partition(":")[0]
    with contextlib.suppress(ValueError):
        return None if "%" in hop else str(ip_address(_unmapped(hop)))
    return None
