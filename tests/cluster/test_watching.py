import asyncio
import re

import pytest

from aiocluster import SettingsError, serve
from support.client import fetch
from support.program import RUN
from support.release import version_of, write_release

FAULTS = {
    "def broken(:": "SyntaxError",
    "nonsense": "NameError",
    "import nowhere": "ModuleNotFoundError",
}


async def test_watch_survives_broken_code_even_at_the_first_start(launch, tmp_path):
    write_release(tmp_path, 0, top="def broken(:")
    program = await launch(*RUN, "--watch", "app:handler", "--port=0", "--workers=1")
    await program.says("Waiting for the code to change")
    write_release(tmp_path, 1)
    port = await program.serving()
    for number, (source, error) in enumerate(FAULTS.items(), 1):
        write_release(tmp_path, "bad", top=source)
        await program.says(f"Reload failed. The app raised {error}")
        assert version_of(await fetch(port)) == str(number)
        write_release(tmp_path, number + 1)
        await program.says(f"clean-up {number}")
    assert version_of(await fetch(port)) == "4"


async def test_only_code_triggers_and_many_files_give_one_reload(launch, tmp_path):
    others = [
        "app.log",
        "__pycache__/a.py",
        ".git/a.py",
        ".#app.py",
        "env/lib/a.py",
        "node_modules/a.py",
    ]
    for name in (*others, "env/pyvenv.cfg", "package/0.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    write_release(tmp_path, 1, bottom="aiocluster.serve(handler, port=0, workers=1, watch=True)")
    program = await launch("app.py", env={"PYTHONDONTWRITEBYTECODE": ""})
    await program.serving()
    for name in others:
        (tmp_path / name).write_text("changed")
    await asyncio.sleep(0.6)  # Three times as long as the watcher waits for quiet.
    assert "has changed" not in program.output
    for number in range(10):
        (tmp_path / f"package/{number}.py").write_text("changed = True")
    await program.says("clean-up 1")
    await asyncio.sleep(0.6)
    assert re.findall("Reloading", program.output) == ["Reloading"]


async def test_named_file_of_any_kind_is_watched(tmp_path):
    (config := tmp_path / "config.toml").touch()
    async with serve(
        write_release(tmp_path / "code", 1), port=0, workers=1, watch=config
    ) as cluster:
        with cluster.events() as events:
            config.write_text("changed = true")
            assert (await anext(events)).generation == 2


async def test_watch_needs_something_to_watch_and_to_reload():
    with pytest.raises(SettingsError, match="does not exist"):
        serve("app:app", watch="/no/such/place")
    with pytest.raises(SettingsError, match="module:name"):
        serve(list, watch=True)


async def test_directory_that_is_renamed_into_place(tmp_path):
    write_release(tmp_path / "package", 1)
    async with serve(
        write_release(tmp_path / "code", 1), port=0, workers=1, watch=tmp_path / "code"
    ) as cluster:
        with cluster.events() as events:
            (tmp_path / "package").rename(tmp_path / "code/package")
            assert (await anext(events)).generation == 2
