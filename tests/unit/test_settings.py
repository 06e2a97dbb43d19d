import subprocess
import sys
from collections import Counter

import pytest

from kvferry.__main__ import make_parser, spell_out_engine_args
from kvferry.cli.config import options
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import UsageError
from kvferry.supervisor.controller import back_off_s


@pytest.fixture
def load(tmp_path):
    def load(*flags, config=None, encoding="utf-8", **environment):
        if config is not None:
            (path := tmp_path / "kvferry.yaml").write_bytes(config.encode(encoding))
            flags += ("--config", str(path))
        return options.load(ServeSettings, make_parser().parse_args(["serve", *flags]), environment)

    return load


def test_a_flag_beats_the_environment_which_beats_the_file_which_beats_the_default(load):
    config = "model: m\nport: 1\nmax-queued: 1\nkv_blocks: 1\n"
    settings = load("--port", "3", config=config, KVFERRY_PORT="2", KVFERRY_MAX_QUEUED="2")
    chosen = settings.server.port, settings.scheduling.max_queued, settings.engine.kv_blocks
    assert chosen == (3, 2, 1)
    assert (settings.model.model, settings.server.host) == ("m", "127.0.0.1")


def test_an_explicit_false_or_zero_wins(load):
    config = "enable_prefix_caching: false\nmax_queued: 0"
    assert load("m", config=config).requests.enable_prefix_caching is False
    assert load("m", config=config).scheduling.max_queued == 0
    assert load("m", "--enable-prefix-caching", config=config).requests.enable_prefix_caching
    off = load("m", "--no-enable-prefix-caching", KVFERRY_ENABLE_PREFIX_CACHING="yes")
    assert off.requests.enable_prefix_caching is False


@pytest.mark.parametrize("key", ["a b'c", "0123", "1.10", "no", "1:1", "1e3", "null"])
def test_text_is_never_mistaken_for_something_else(load, key):
    assert load("m", "--api-key", key).server.api_key == (key,)
    written = f"'{key}'" if key == "null" else key
    assert load("m", config=f"api_key: {written}").server.api_key == (key,)


@pytest.mark.parametrize("text", ["10", "010", "+10", "1_0", "1e1", ".1e2", "10.0", " 10"])
def test_a_number_may_be_spelt_as_in_python(load, text):
    settings = load("m", "--instances", text, "--drain-timeout-s", text)
    assert (settings.cluster.instances, settings.scheduling.drain_timeout_s) == (10, 10)


def test_several_keys_are_all_kept(load):
    assert load("m", "--api-key", "A", "--api-key", "B C").server.api_key == ("A", "B C")
    assert load("m", config="api-key: [A, B C]").server.api_key == ("A", "B C")


def test_a_model_may_have_several_names(load):
    flag = "--served-model-name"
    assert load("m").served_names == ("m",)
    assert load("m", flag, "a", "b c", flag, "d", "a").served_names == ("a", "b c", "d")
    assert load("m", config="served-model-name: [a, b c]").served_names == ("a", "b c")
    assert load(flag, "a", "b", config="model: m").served_names == ("a", "b")


def test_a_single_name_may_have_a_space_and_may_come_before_the_model(load):
    for settings in (
        load("m", "--served-model-name", "my model"),
        load("--served-model-name", "my model", "m"),
        load("m", config="served-model-name: my model"),
        load("m", KVFERRY_SERVED_MODEL_NAME="my model"),
    ):
        assert (settings.model.model, settings.served_names) == ("m", ("my model",))


def test_the_variables_that_kubernetes_sets_for_a_service_are_ignored(load):
    links = {"PORT": "tcp://10.0.0.1:8000", "SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "8000"}
    links |= {"SERVICE_PORT_HTTP": "80", "PORT_8000_TCP": links["PORT"], "PORT_80_TCP_PORT": "80"}
    services = ("KVFERRY", "KVFERRY_GATEWAY", "KVFERRY_METRICS", "KVFERRY_1")
    variables = {f"{name}_{end}": value for name in services for end, value in links.items()}
    assert load("m", **variables) == load("m")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_opens(load, encoding):
    assert load("m", config="port: 9\r\ninstances: null\r\n", encoding=encoding).server.port == 9


@pytest.mark.parametrize(
    ("flags", "given", "named"),
    [
        ([], {}, "MODEL is missing"),
        (["m", "--instances", "0"], {}, "--instances can't be '0'"),
        (["m", "--instances", "1.5"], {}, "--instances can't be '1.5'"),
        (["m", "--queue-timeout-s", "nan"], {}, "--queue-timeout-s"),
        (["m", "--engine", "tensorrt"], {}, "one of auto, torch, vllm, remote, sim"),
        (["m", "--instance", "2"], {}, "--instance"),
        (["m", "--config", "nowhere.yaml"], {}, "nowhere.yaml"),
        (["m", "--config", "~nobody.yaml"], {}, "~nobody.yaml"),
        (["m"], {"KVFERRY_PORT": "http"}, "KVFERRY_PORT can't be 'http'"),
        (["m"], {"KVFERRY_INSTANCE": "2"}, "Did you mean KVFERRY_INSTANCES"),
        (["m"], {"config": "port: 1\nkv_block: 2"}, "line 2: kv_block .* Did you mean kv_blocks"),
        (["m"], {"config": "max-queued: 1\nmax_queued: 2"}, "given twice"),
        (["m"], {"config": "api_key:"}, "api_key can't be ''"),
        (["m", "--api-key", ""], {}, "--api-key can't be ''"),
        (["m", "--allowed-origins", "https://a.example/"], {}, "--allowed-origins can't be"),
        (["m"], {"config": "port: [1]"}, "single value"),
        (["m"], {"config": "observe: maybe"}, "line 1: observe must be true or false"),
        (["m"], {"config": "port: 1\nhost: é", "encoding": "cp1252"}, "line 2 isn't UTF-8"),
        (["m"], {"config": "- port"}, "key: value"),
        (["m"], {"config": "port: 'open"}, "isn't valid YAML"),
    ],
)
def test_a_mistake_is_refused_by_name(load, flags, given, named):
    with pytest.raises(UsageError, match=named):
        load(*flags, **given)


def test_other_programs_variables_are_left_alone(load):
    assert load("m", KVFERRY_TEST_DATA="x", KVFERRY_URL="x", KVFERRY_SERVICE_HOST="x") == load("m")


def test_each_setting_is_declared_once():
    assert max(Counter(s.name for s in options.settings_of(ServeSettings)).values()) == 1


def test_the_help_has_each_settings_docstring_and_default(capsys):
    with pytest.raises(SystemExit):
        make_parser("serve").parse_args(["serve", "--help"])
    assert "The address to listen on. (default: 127.0.0.1)" in " ".join(
        capsys.readouterr().out.split()
    )


@pytest.mark.parametrize("command", ["serve", "status"])
def test_a_command_imports_no_other_commands_code(command):
    code = (
        "import sys; from kvferry.__main__ import make_parser; "
        f"make_parser({command!r}).parse_args([{command!r}]); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"docstring_parser", "kvferry.bench", "kvferry.simulator", "numpy", "yaml"}


def test_restarts_back_off_up_to_a_limit():
    assert [back_off_s(n) for n in (1, 2, 3, 4, 5, 8, 9999)] == [0, 0.5, 1, 2, 4, 30, 30]


def test_a_list_comes_from_repeated_flags_a_yaml_list_or_words(load):
    assert load("m", "--upstream", "a", "--upstream", "b").engine.upstream == ("a", "b")
    assert load("m", KVFERRY_UPSTREAM="a b").engine.upstream == ("a", "b")
    args = ("--seed", "1", '{"it\'s": 1}')
    config = """engine_args: [--seed, 1, '{"it''s": 1}']"""
    assert load("m", config=config).engine.engine_args == args
    assert load(*spell_out_engine_args(["serve", "m", "--", *args])[1:]).engine.engine_args == args


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--upstream a", "--upstream is for --engine remote, not torch"),
        ("--engine torch --tensor-parallel-size 2", "-size is for --engine vllm, not torch"),
        ("--engine sim --dtype float16", "--dtype is for --engine torch or vllm, not sim"),
        ("--profile a10-7b", "--profile is for --engine sim, not torch"),
        ("--engine remote --engine-args=-x", "What follows `--` is for --engine vllm"),
    ],
)
def test_another_engines_setting_is_marked_and_refused(load, flags, named):
    with pytest.raises(UsageError, match=named):
        load("m", *flags.split()).engine.check()
    helps = {setting.flag: setting.help for setting in options.settings_of(ServeSettings)}
    assert helps[[w for w in flags.split() if w[0] == "-"][-1].split("=")[0]].startswith("[")
