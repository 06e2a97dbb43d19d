"""Which version of which model a request gets."""

import asyncio
from types import SimpleNamespace

import pytest

from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.models import loader
from kvferry.gateway.models.registry import ModelRegistry, ModelVersion
from kvferry.protocol.control import Membership, PoolStatus
from kvferry.protocol.errors import CallError, UsageError
from kvferry.protocol.types import LoraAdapter, Pool, Reason

OLD, NEW, OTHER = Pool("m", "old"), Pool("m", "new"), Pool("other", "old")


def registry_of(statuses, names, leaving=(), adapters=()):
    """`names` has the pools whose tokenizers are loaded."""
    instance = SimpleNamespace(capacity=SimpleNamespace(blocks=4, block_size=16))
    pools = {status.pool: dict.fromkeys(status.instances, instance) for status in statuses}
    leaving = dict.fromkeys(leaving, Reason.DRAIN)
    membership = Membership(pools=tuple(statuses), leaving=leaving, adapters=adapters)
    registry = ModelRegistry(
        SimpleNamespace(membership=membership, manager=SimpleNamespace(pools=pools))
    )
    inputs = SimpleNamespace(is_embedding=False)
    registry.versions = {
        one.pool: ModelVersion(one, names[one.pool], inputs)
        for one in statuses
        if one.pool in names
    }
    return registry


def test_a_name_that_only_a_leaving_version_has_leads_to_its_successor():
    statuses = PoolStatus(OLD, frozenset("a")), PoolStatus(NEW, frozenset("b"))
    registry = registry_of(statuses, {OLD: ("m", "alias"), NEW: ("m",)}, leaving="a")
    old, new = registry.versions.values()
    assert registry.resolve("alias", None).version is new
    assert registry.resolve("alias", None, fingerprint="old").version is old
    assert (registry.is_superseded(old), registry.is_superseded(new)) == (True, False)


@pytest.mark.parametrize("left", ["", "a"])
def test_a_name_passes_from_a_model_that_leaves_to_one_that_stays(left):
    statuses = PoolStatus(OLD, frozenset(left)), PoolStatus(OTHER, frozenset("b"))
    names = {OLD: ("m", "alias", "own"), OTHER: ("other", "m", "alias")}
    registry = registry_of(statuses, names, left, (LoraAdapter("sql", "m", "/sql", "digest"),))
    old, other = registry.versions.values()
    chosen = [registry.resolve(name, None).version for name in ("m", "alias", "own", "sql")]
    assert chosen == [other, other, old, old]
    assert not registry.is_superseded(old)  # Or a request for it would be tokenized for ever.


def test_at_zero_instances_a_version_that_failed_or_has_gone_gets_nothing():
    statuses = PoolStatus(OLD), PoolStatus(NEW, failure="It is broken.")
    registry = registry_of(statuses, {OLD: ("m",), NEW: ("m",)})
    old, new = registry.versions.values()
    assert registry.resolve("m", None).version is old
    registry.versions = {OLD: old}
    assert registry.is_superseded(new)


def test_a_gateway_opens_without_a_model_that_it_cant_reach_and_loads_it_later(monkeypatch):
    for name in "_UNREACHABLE_S", "_RETRY_S", "_RETRY_AFTER_ERROR_S":
        monkeypatch.setattr(loader, name, 0.001)
    statuses = PoolStatus(OLD, frozenset("a")), PoolStatus(OTHER, frozenset("b"))
    registry, errors = registry_of(statuses, {}), {OTHER: CallError(503, "It is cut off.")}

    async def describe(call):
        if call.pool in errors:
            raise errors[call.pool]
        return {}

    async def load(pool, _):
        return ModelVersion(PoolStatus(pool), (pool.model,), None)

    async def run():
        def follow():
            models.follow(Membership(pools=statuses))
            tried.set()

        async def until(condition):
            while not condition():
                tried.clear()
                await tried.wait()

        tried = asyncio.Event()
        models = loader.ModelLoader(registry, SimpleNamespace(call_leader=describe), load, follow)
        follow()
        await models.has_tried_all.wait()
        assert list(registry.listed()) == ["m"]
        errors[OTHER] = UsageError("It is broken.")
        await until(lambda: registry.load_errors)
        errors.clear()
        await until(lambda: OTHER in registry.versions)
        assert not registry.load_errors

    asyncio.run(asyncio.wait_for(run(), 60))


def test_the_default_model_doesnt_change_while_it_loads():
    registry = registry_of([PoolStatus(OLD), PoolStatus(OTHER)], {OTHER: ("other",)})
    with pytest.raises(ApiError, match="still loading"):
        registry.resolve(None, None, is_embedding=False)
    assert registry.resolve(None, ["other", "m"], is_embedding=False).name == "other"
    with pytest.raises(ApiError, match="isn't served here"):
        registry.resolve("m", ["other"])
