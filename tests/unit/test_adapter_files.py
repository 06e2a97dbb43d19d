"""Finding and checking an adapter's files."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvferry.models.adapter import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    find_adapter,
    parse_lora_modules,
    read_adapter,
)
from kvferry.models.model import find_model
from kvferry.protocol.errors import UsageError

CONFIG = {"peft_type": "LORA", "r": 2, "bias": "none", "use_dora": False, "loftq_config": {}}
LAYER = "model.layers.1.mlp.up_proj"


def shapes(layer=LAYER, inputs=8, outputs=12):
    return {f"{layer}.lora_A.weight": (2, inputs), f"{layer}.lora_B.weight": (outputs, 2)}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 8, "num_hidden_layers": 2}')
    save_file({f"{LAYER}.weight": np.ones((12, 8), "f")}, tmp_path / "model.safetensors")
    (folder := tmp_path / "sql").mkdir()
    save(folder)
    return folder


def save(folder, tensors=None, value=1, **config):
    (folder / CONFIG_FILE).write_text(json.dumps(CONFIG | config))
    tensors = (tensors or shapes()).items()
    arrays = {f"base_model.model.{name}": np.full(shape, value, "f") for name, shape in tensors}
    save_file(arrays, folder / WEIGHTS_FILE)


def find(folder, **options):
    return find_adapter("sql", str(folder), find_model(str(folder.parent)), "base", **options)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"use_dora": True}, "use_dora: true"),
        ({"bias": "all"}, 'bias: "all"'),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"newest_variant_config": {"k": 1}}, "newest_variant_config"),
        ({"r": "two"}, r"got `str` - at `\$\.r`"),
        ({"rank_pattern": {"(": 2}}, "unterminated subpattern"),
        ({"r": 4}, "up_proj lacks an A and a B of rank 4"),
        ({"tensors": shapes() | {"lm_head.weight": (9, 8)}}, "lm_head.weight is no part"),
        ({"tensors": shapes("model.vision_tower.0.fc")}, "no layer that text passes"),
        ({"lora_alpha": float("nan")}, "aren't finite"),
        ({"tensors": shapes("model.layers.1.mlp.experts.0.up_proj")}, "routed experts"),
        ({"tensors": shapes("model.layers.1.mlp.gate")}, "their router"),
        ({"tensors": shapes("model.layers.2.mlp.up_proj")}, "the model has 2 layers"),
        ({"tensors": shapes("model.layers.0.x", inputs=16)}, "hidden size, 8"),
        (
            {"tensors": shapes(outputs=16), "base_model_name_or_path": "big/one"},
            r"\[16, 8\], and the model's has \[12, 8\]\. It was trained on big/one",
        ),
    ],
)
def test_what_isnt_plain_lora_for_this_model_is_refused_by_name(folder, change, words):
    save(folder, **change)
    with pytest.raises(UsageError, match=words):
        find(folder)


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        (WEIGHTS_FILE, lambda data: data[:-4], "cut short"),
        (WEIGHTS_FILE, lambda data: b"version https://git-lfs", "Git LFS pointer"),
        (WEIGHTS_FILE, lambda data: data.replace(b"F32", b"I32"), "is I32"),
        (WEIGHTS_FILE, None, "safe_serialization"),
        (CONFIG_FILE, lambda data: data[:-1], "Can't read .*adapter_config.json"),
        (CONFIG_FILE, None, "a folder that PEFT saved"),
    ],
)
def test_a_damaged_or_missing_file_is_refused(folder, name, edit, words):
    file = folder / name
    file.write_bytes(edit(file.read_bytes())) if edit else file.unlink()
    with pytest.raises(UsageError, match=words):
        find(folder)


def test_what_only_looks_unsupported_is_taken(folder):
    shared = shapes("model.layers.1.mlp.shared_experts.gate_proj")
    save(folder, shared, runtime_config={"ephemeral_gpu_offload": False})
    assert find(folder)


def test_a_rank_over_the_limit_is_refused(folder):
    assert find(folder, max_rank=2)
    with pytest.raises(UsageError, match=r"rank 2\. Raise --max-lora-rank"):
        find(folder, max_rank=1)


@pytest.mark.parametrize("change", [{"value": 2}, {"lora_alpha": 3}])
def test_files_may_be_saved_anew_but_not_changed(folder, change):
    adapter = find(folder)
    text = json.dumps(CONFIG, indent="\t", sort_keys=True)
    (folder / CONFIG_FILE).write_text(text + " \n", "utf-16", newline="\r\n")
    assert read_adapter(adapter).digest == adapter.digest
    save(folder, **change)
    with pytest.raises(UsageError, match="sql have changed"):
        read_adapter(adapter)


def test_one_from_the_hub_stays_at_the_commit_that_was_loaded(folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (cached := folder.parent / "models--org--sql" / "refs").mkdir(parents=True)
    base, found = find_model(str(folder.parent)), []
    for value, commit in enumerate(["a" * 40, "b" * 40]):
        save(folder, value=value)
        shutil.copytree(folder, cached.parent / "snapshots" / commit)
        (cached / "main").write_text(commit)
        found.append(find_adapter("sql", "org/sql", base, "base"))
    assert found[0].path == f"org/sql@{'a' * 40}"
    assert read_adapter(found[0]).digest != found[1].digest
    with pytest.raises(UsageError, match="org/other from Hugging Face"):
        find_adapter("sql", "org/other", base, "base")


def test_the_flag_takes_names_and_paths():
    assert parse_lora_modules(["a=./x=1", "org/b = y"]) == {"a": "./x=1", "org/b": "y"}
    for given in ["./x"], ["a="], ["a=x", "a=y"]:
        with pytest.raises(UsageError, match="--lora-modules"):
            parse_lora_modules(given)
