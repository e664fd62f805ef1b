"""Draws the tables of docs/performance.md, so that each figure is written down only once."""

import re
from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).parents[1] / "docs/performance.md"
# | What | Our figure | The fastest peer | Its figure | The ratio (least to most) |
ROW = re.compile(
    r"^\| ([^|]+) \| [^|]+ \| ([^|]+) \| [^|]+ \| \**([\d.]+).\** \(([\d.]+) to ([\d.]+)\)", re.M
)
COLUMNS = (("aiohttp", "Streams", "Starting and running"), ("ASGI", "The bus", "The state"))


def draw(axes, title: str, rows: list[tuple[str, ...]]) -> None:
    ratios, least, most = ([float(row[at]) for row in rows] for at in (2, 3, 4))
    places = range(len(rows))
    colours = ["#2563eb" if ratio >= 1 else "#dc2626" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.hlines(places, least, most, color="black", linewidth=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(2, color="#9ca3af", linewidth=0.8, linestyle="dashed")
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 8], map(str, ticks))
    axes.set_yticks(places, [f"{row[0].replace('`', '')} ({row[1]})" for row in rows])
    axes.set(title=title, xlim=(0.25, 16), ylim=(len(rows) - 0.5, -0.5))
    axes.minorticks_off()


def main() -> None:
    parts = (text.partition("\n") for text in PAGE.read_text().split("\n## "))
    tables = {title: ROW.findall(text) for title, _, text in parts}
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ratios", "font.size": 8}
    figure = pyplot.figure(figsize=(12, 10), layout="constrained")
    figure.suptitle("aiocluster over the fastest peer. Right of 1 is ahead, and 2 is the goal.")
    for column, titles in zip(figure.subfigures(1, 2), COLUMNS, strict=True):
        heights = [len(tables[title]) for title in titles]
        for axes, title in zip(column.subplots(3, height_ratios=heights), titles, strict=True):
            draw(axes, title, tables[title])
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
