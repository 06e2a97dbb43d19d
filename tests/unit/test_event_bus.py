import asyncio

import pytest

from kvferry.observe import bus
from kvferry.observe.settings import ObserveSettings


def test_the_cluster_is_surveyed_only_if_it_is_observed(monkeypatch):
    monkeypatch.setattr(bus, "_SNAPSHOT_S", 0)

    async def status():
        raise LookupError("surveyed")

    def watch(observe):
        asyncio.run(bus.EventBus(ObserveSettings(observe)).watch(status))

    watch(observe=False)
    with pytest.raises(LookupError, match="surveyed"):
        watch(observe=True)
