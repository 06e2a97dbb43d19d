import pytest

from kvferry.engines.plan import engine_kind
from kvferry.engines.settings import EngineSettings
from kvferry.models.model import Vocabulary, find_model


@pytest.fixture(autouse=True)
def _own_weight_cache(tmp_path, monkeypatch):
    import huggingface_hub.constants  # noqa: F401 - so that it has read the usual place already

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def plan_for():
    def plan(model, instances=1, **fields):
        settings = EngineSettings(**{"block_size": 4, "kv_blocks": 64, "device": "cpu"} | fields)
        return engine_kind(settings).plan(
            find_model(str(model)), settings, instances, Vocabulary(200, str(model))
        )

    return plan


@pytest.fixture
def load_engine(plan_for):
    def load(model, **fields):
        plan = plan_for(model, **fields)
        return engine_kind(plan.settings).load(plan, plan.assignments[0])

    return load
