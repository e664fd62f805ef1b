from soak import soak


async def test_short_soak(tmp_path):
    for chaos, faults in await soak(tmp_path, seed=1, seconds=12):
        assert faults == [], f"{chaos.name}\n{chaos.log[-5000:]}"
        assert chaos.done and chaos.clients.answered
