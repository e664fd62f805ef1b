"""Reading one value, as a Python object or as people type it. A ValueError says what fits."""

import math
import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Literal, NamedTuple

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES: dict[str, float] = {"": 1, "b": 1} | {
    letter + ending: 1024**power
    for power, letter in enumerate("kmgt", 1)
    for ending in ("", "b", "i", "ib")
}
_TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def _word(value: object) -> str:
    return str(value).strip().lower()


def _quantity(value: object, units: dict[str, float]) -> float:
    """A number with one of `units`. Anything else is NaN, which fails every range check."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*([a-z]*)", _word(value))
    return float(match[1]) * units.get(match[2], math.nan) if match else math.nan


def integer(low: int, high: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        number = _quantity(_word(value).replace("_", ""), {"": 1})
        if not (low <= number <= high and number.is_integer()):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(number)

    return parse


def seconds(value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    number = _quantity(value, _SECONDS)
    if not 0 <= number < 1e9:
        raise ValueError("a time such as 30, 30s, 500ms or 5m")
    return number


def positive_seconds(value: object) -> float:
    if (number := seconds(value)) == 0:
        raise ValueError("a time above zero")
    return number


def boolean(value: object) -> bool:
    if _word(value) not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[_word(value)]


def choice(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if _word(value) not in words:
            raise ValueError(" or ".join(words))
        return _word(value)

    return parse


def unless(words: str, parse: Callable[[object], object]) -> Callable[[object], object]:
    """Like `parse`, but each of the `words` stands for None."""

    def parse_or_none(value: object) -> object:
        try:
            return None if _word(value) in words.split() else parse(value)
        except ValueError as error:
            raise ValueError(f"{error}, or {words.split()[0]}") from None

    return parse_or_none


def size(value: object) -> int:
    """M, MB and MiB all mean 1,024 x 1,024 bytes, as they do to Docker."""
    number = _quantity(value, _BYTES)
    if not 1 <= number < 2**60:
        raise ValueError("a size such as 512M or 2GiB")
    return int(number)


def name(value: object) -> str:
    if not re.fullmatch(r"[\w.:@-]{1,64}", text := str(value).strip()):
        raise ValueError("up to 64 letters, digits and the signs . : @ _ -")
    return text


def networks(value: object) -> list[str]:
    from ipaddress import ip_network

    try:
        texts = filter(None, map(str.lower, _items(value)))
        return [t if t in ("*", "unix") else str(ip_network(t, strict=False)) for t in texts]
    except ValueError:
        raise ValueError("IP addresses, networks such as 10.0.0.0/8, unix or *") from None


def path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not _word(value):
        raise ValueError("the path of a file")
    return os.path.expanduser(str(value).strip())


def path_prefix(value: object) -> str:
    if not re.fullmatch(r"[\w.~/-]*", text := str(value).strip().strip("/"), re.ASCII):
        raise ValueError("a path such as /api")
    return text and f"/{text}"


def redis_url(value: object) -> str:
    if not re.match("(rediss?|unix)://", text := str(value).strip()):
        raise ValueError("a URL that starts with redis://, rediss:// or unix://")
    return text


def switch_or_path(value: object) -> bool | str:
    if not _word(value):
        raise ValueError("a path, or true or false")
    return _TRUTH.get(_word(value), os.path.expanduser(str(value).strip()))


def switch_or_paths(value: object) -> bool | list[str]:
    if _word(value) in _TRUTH:
        return _TRUTH[_word(value)]
    return [os.path.expanduser(text) for text in _items(value)]


def _items(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(item).strip() for item in items]


def file_mode(value: object) -> int:
    digits = f"{value:o}" if type(value) is int else _word(value).removeprefix("0o")
    if not re.fullmatch("0?[0-7]{3}", digits):
        raise ValueError('octal permissions such as 0o660 or "660"')
    return int(digits, 8)


def host(value: object) -> str:
    name = str(value).strip().removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,}(%[\w.-]+)?", name):
        raise ValueError("a host name or IP address without a port, such as 0.0.0.0 or ::")
    return name


port = integer(0, 65535)


class Address(NamedTuple):
    kind: Literal["tcp", "unix", "fd"]
    name: str  # The host, or the path.
    number: int  # The port, or the descriptor.


def address(text: str) -> Address:
    kind, _, rest = text.partition(":")
    try:
        if kind.lower() == "unix" and rest.strip():
            return Address("unix", os.path.expanduser(rest.strip()), 0)
        if kind.lower() == "fd":
            return Address("fd", "", integer(0, 2**31 - 1)(rest.removeprefix("//")))
        name, _, number = text.removeprefix("http://").removesuffix("/").rpartition(":")
        if ":" in name and not name.startswith("["):
            raise ValueError
        return Address("tcp", host("0.0.0.0" if text.startswith(":") else name), port(number))
    except ValueError:
        raise ValueError("addresses like host:port, [::1]:port, unix:PATH or fd:N") from None


def address_or_port(value: object) -> str:
    text = str(value).strip()
    address(text := f"127.0.0.1:{text}" if text.isdecimal() else text)
    return text


def addresses(value: object) -> list[str]:
    texts = _items(value)
    for text in texts:
        address(text)
    return texts
