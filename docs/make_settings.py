"""Writes settings.md from the declarations. `make docs` runs it, and a test holds the two equal."""

from pathlib import Path

from aiocluster._settings import DECLARED, USUAL_VARIABLES

PAGE = Path(__file__).with_name("settings.md")
START = """\
<!-- Written by `make docs`, from aiocluster/_settings/__init__.py. -->

# Settings

Each is a keyword of `serve()` (`stop_timeout=10`), a flag of `aiocluster run` (`--stop-timeout 10`)
and a variable (`AIOCLUSTER_STOP_TIMEOUT=10`). The variable yields to the other two, and an empty
one is unset. A wrong value is refused, with its source and what is accepted.

| Values | Are written |
|---|---|
| Times | `30`, `30s`, `500ms`, `5m`, `1h`, or a `timedelta` |
| Sizes | Bytes, `512M`, `512MB` or `512MiB`. All units are powers of 1,024. |
| Switches | `true`, `yes`, `on`, `1` and their opposites. As flags, like `--no-preload`. |
| Lists | A list, or items with commas between them |

Letter case and stray spaces do not matter, except inside paths and names.

| Setting | Default | |
|---|---|---|
"""


def page() -> str:
    rows = []
    for name, setting in DECLARED.items():
        default = setting.default
        shown = f"{default:g} s" if isinstance(default, float) else str(default).lower()
        usual = f"`{USUAL_VARIABLES[name]}` is honoured." if name in USUAL_VARIABLES else ""
        text = " ".join(filter(None, (setting.metadata["help"], setting.metadata["more"], usual)))
        rows.append(f"| `{name}` | {'' if default is None else shown} | {text} |\n")
    return START + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
