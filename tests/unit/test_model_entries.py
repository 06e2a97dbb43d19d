"""`models:` in a config."""

import pytest

from kvferry.__main__ import make_parser
from kvferry.cli.config import options
from kvferry.cli.serve import load_models
from kvferry.launcher.checks import check_settings
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import UsageError

CONFIG = """\
engine: vllm
tensor-parallel-size: 2
max-model-len: 4096
instances: 4
models:
  - {model: big, served-model-name: [large, l], lora-modules: sql=./sql}
  - model: tiny
    engine: torch
    instances: 1
    min-instances: 0
    gpus-per-instance: 0.5
  - {model: theirs, engine: remote, upstream: [a, b], max_model_len: 100}
"""


@pytest.fixture
def parse(tmp_path):
    def parse(config, *flags, command="serve", encoding="utf-8"):
        (path := tmp_path / "k.yaml").write_bytes(config.encode(encoding))
        return make_parser(command).parse_args([command, *flags, "--config", str(path)])

    return parse


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_entry_inherits_what_its_engine_takes(parse, encoding):
    args = parse(CONFIG.replace("\n", " \r\n"), "--port", "1", encoding=encoding)
    large, tiny, theirs = models = load_models(args, {"KVFERRY_KV_STORE": "redis://127.0.0.1"})
    check_settings(*models)
    assert [one.served_names for one in models] == [("large", "l"), ("tiny",), ("theirs",)]
    assert [one.engine.tensor_parallel_size for one in models] == [2, 1, 1]
    assert [one.engine.max_model_len for one in models] == [4096, 4096, 100]
    assert [one.cluster.instances for one in models] == [4, 1, None]
    assert {one.server.port for one in models} == {1}
    assert (bool(large.store.kv_store), theirs.store.kv_store) == (True, None)
    assert (tiny.sizes(2).least, tiny.sizes(2).most) == (0, 1)


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        (
            "{model: b, instanses: 2}",
            r"line 3: instanses isn't a known key. Did you mean instances",
        ),
        ("{model: b, instances: two}", r"line 3: instances can't be 'two'"),
        ("{model: b, port: 1}", "line 3: port is for the whole server"),
        ("{instances: 2}", "line 3: this entry of `models:` has no `model`"),
        ("b", "line 3: an entry of models must hold"),
        ("{model: a}", "line 3: the name 'a' is taken, at .*line 2"),
        ("{model: b, served-model-name: [b, a]}", "line 3: the name 'a' is taken"),
        ("{model: b, engine: sim, dtype: float32}", "line 3: --dtype is for --engine"),
        ("{model: b, instances: 3, max-instances: 2}", "line 3: --instances 3 is out of bounds"),
        ("{model: b, engine: remote, min-instances: 0}", "line 3: --min-instances isn't for"),
        ("{model: b, lora-modules: b=./b}", "line 3: --lora-modules has 'b', which is a model's"),
        ("{model: b, lora-modules: a=./b}", "--lora-modules has 'a', which is a model's"),
        ("{model: b, lora-modules: x=./b}", "--lora-modules has 'x', which is another adapter's"),
        ("{model: b}\nmodel: c", "line 4: model can't go with `models:`"),
        ("{model: b}\nserved-model-name: c", "line 4: served-model-name is for one model"),
    ],
)
def test_a_mistake_is_refused_by_its_line(parse, entry, named):
    args = parse(f"models:\n  - {{model: a, lora-modules: x=./x}}\n  - {entry}\n")
    with pytest.raises(UsageError, match=named):
        check_settings(*load_models(args, {}))


def test_a_command_for_one_model_takes_the_entry_that_it_names(parse):
    def load(*flags):
        return options.load(ServeSettings, parse(CONFIG, *flags, command="demo"), {})

    assert load("l").model.model == load("big").model.model == "big"
    assert load("tiny", "--instances", "2").cluster.instances == 2
    check_settings(load("tiny"))
    assert load("tiny", "--runtime", "ray").cluster.gpus_per_instance == 0.5
    for flags in (), ("other",):
        with pytest.raises(UsageError, match="Give its name as MODEL: large, tiny, theirs"):
            load(*flags)
    with pytest.raises(UsageError, match="MODEL can't go with `models:`"):
        load_models(parse(CONFIG, "large"), {})
