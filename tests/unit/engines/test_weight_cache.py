import os
import shutil
from types import SimpleNamespace

import pytest

from kvferry.config.files import cache_folder
from kvferry.engines.torch import weight_cache
from tests.models import save_tiny


@pytest.fixture
def weights(tmp_path):
    """Four entries of 100 bytes, from the least recently loaded on."""
    paths = [tmp_path / f"{name}.pt" for name in "abcd"]
    for loaded_at, path in enumerate(paths):
        path.write_bytes(bytes(100))
        os.utime(path, (loaded_at, loaded_at))
    return paths


def test_the_weight_cache_keeps_what_is_in_use_and_the_most_recent(tmp_path, weights, monkeypatch):
    monkeypatch.setattr(weight_cache, "_UNUSED_BYTES", 150)
    (killed := tmp_path / "e.partial").touch()
    (converting := tmp_path / "f.partial").touch()
    weight_cache.take_into_use(weights[0])
    os.utime(weights[0], (0, 0))
    with weight_cache.entry_lock(converting):
        weight_cache.make_room(tmp_path, 100)
    assert [path.exists() for path in weights] == [True, False, False, True]
    assert (killed.exists(), converting.exists()) == (False, True)


def test_the_weight_cache_makes_room_on_a_full_disk_and_never_fills_it(
    tmp_path, weights, monkeypatch
):
    def disk_usage(_):
        return SimpleNamespace(free=(1 << 30) + 100 * sum(not path.exists() for path in weights))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    weight_cache.make_room(tmp_path, 200)
    assert [path.exists() for path in weights] == [False, False, True, True]
    with pytest.raises(OSError, match="No space"):
        weight_cache.make_room(tmp_path, 500)


def test_a_conversion_prunes_the_cache_but_not_of_a_loaded_model(
    tmp_path, load_engine, monkeypatch
):
    monkeypatch.setattr(weight_cache, "_UNUSED_BYTES", 0)
    (stale := cache_folder("weights") / "stale.pt").write_bytes(b"unused")
    save_tiny(tmp_path)
    for dtype in ("float32", "bfloat16"):
        load_engine(tmp_path, dtype=dtype)
    assert (stale.exists(), len(list(stale.parent.glob("*.pt")))) == (False, 2)
