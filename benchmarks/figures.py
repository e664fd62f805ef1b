"""Printing what was measured."""

from statistics import median


def spread(figures: list[float], form: str = ".0f") -> str:
    return f"{median(figures):{form}} ({min(figures):{form}} to {max(figures):{form}})"


def report(title: str, unit: str, figures: dict[str, list[float]]) -> None:
    """Each list has one figure for each round. The first is ours."""
    print(f"\n{title}\n  {'':22}{unit:>14}   ours / theirs: median (least to most)")
    ours, *_ = figures.values()
    for name, theirs in figures.items():
        line = f"  {name:22}{median(theirs):14,.{0 if median(theirs) > 100 else 2}f}"
        if theirs is not ours:
            line += "   " + spread([a / b for a, b in zip(ours, theirs, strict=True)], ".2f")
        print(line, flush=True)
