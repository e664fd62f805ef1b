"""Joining the workers' metrics into the cluster's, so that no counter ever falls."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Sample = tuple[str, dict[str, str], float]
_Series = tuple[str, tuple[tuple[str, str], ...]]
_Buckets = dict[str, float]  # Each upper bound's running count.

_SUMMED = ("counter", "histogram", "summary")


class Family(NamedTuple):
    name: str
    type: str
    help: str
    samples: list[Sample]


def gauge(name: str, help: str, values: float | Mapping[Any, float], label: str = "") -> Family:
    name = f"aiocluster_{name}"
    if isinstance(values, Mapping):
        return Family(name, "gauge", help, [(name, {label: str(k)}, v) for k, v in values.items()])
    return Family(name, "gauge", help, [(name, {}, values)])


def counter(name: str, help: str, values: float | Mapping[Any, float], label: str = "") -> Family:
    totals = gauge(f"{name}_total", help, values, label)
    return totals._replace(name=f"aiocluster_{name}", type="counter")


@dataclass
class _Merged:
    help: str
    values: dict[_Series, float] = field(default_factory=dict)
    buckets: dict[_Series, _Buckets] = field(default_factory=dict)

    def samples(self) -> Iterator[Sample]:
        for (name, labels), buckets in self.buckets.items():
            yield from ((name, {**dict(labels), "le": le}, n) for le, n in buckets.items())
        yield from ((name, dict(labels), value) for (name, labels), value in self.values.items())


class Totals:
    def __init__(self) -> None:
        self._families: dict[tuple[str, str], _Merged] = {}  # By name and type, the latest last.

    def add(self, families: Iterable[Family], index: int | None) -> None:
        """What cannot be summed is labelled with `index`, or without one left out."""
        for name, type, help, samples in families:
            merged = self._families.pop((name, type), None) or _Merged(help)
            self._families[name, type] = merged
            merged.help = help
            histograms: dict[_Series, _Buckets] = {}
            for sample, labels, value in samples:
                if type not in _SUMMED or (type == "summary" and "quantile" in labels):
                    if index is not None:
                        label = "aiocluster_worker" if "worker" in labels else "worker"
                        merged.values[_series(sample, labels | {label: str(index)})] = value
                elif type == "histogram" and "le" in labels:
                    others = {label: text for label, text in labels.items() if label != "le"}
                    histograms.setdefault(_series(sample, others), {})[labels["le"]] = value
                elif sample != f"{name}_created":
                    series = _series(sample, labels)
                    merged.values[series] = merged.values.get(series, 0) + value
            for series, buckets in histograms.items():
                merged.buckets[series] = _add_buckets(merged.buckets.get(series, {}), buckets)

    def copy(self) -> "Totals":
        twin = Totals()
        for key, merged in self._families.items():
            parts = merged.values.copy(), merged.buckets.copy()
            twin._families[key] = _Merged(merged.help, *parts)
        return twin

    def families(self) -> list[Family]:
        by_name = {  # New code may give a name another type, and a text can hold only one.
            name: Family(name, type, merged.help, samples)
            for (name, type), merged in self._families.items()
            if (samples := list(merged.samples()))
        }
        return list(by_name.values())


def _series(sample: str, labels: dict[str, str]) -> _Series:
    return sample, tuple(sorted(labels.items()))


def _add_buckets(old: _Buckets, new: _Buckets) -> _Buckets:
    if not old or old.keys() == new.keys():
        return {le: old.get(le, 0) + count for le, count in new.items()}

    # A reload has changed the bounds. Each side counts what it knows to be below each of them.
    def below(buckets: _Buckets, le: str) -> float:
        bounds = sorted(buckets, key=float)
        rank = bisect_right(bounds, float(le), key=float)
        return buckets[bounds[rank - 1]] if rank else 0

    return {le: below(old, le) + below(new, le) for le in sorted(old | new, key=float)}
