"""Reading the tenants file, at the start and again."""

import hashlib
import json
import traceback

import pytest

from kvferry.config.tenants import TenantEntry, read_tenants
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.tenants.keys import ApiKeys
from kvferry.gateway.tenants.watcher import TenantsWatcher
from kvferry.protocol.errors import UsageError
from kvferry.protocol.events import TenantsReloaded
from kvferry.protocol.types import Tenant

KEY = "sk-SECRET"
DIGEST = hashlib.sha256(KEY.encode())
GOOD = f"tenants:\n  - name: a\n    key: {KEY}\n"
FULL = {
    "name": "a",
    "key_sha256": DIGEST.hexdigest().upper(),
    "weight": 0.5,
    "min-priority": -2,
    "models": ["large", "007"],
    "max_concurrent": None,
    "tokens_per_minute": 200_000,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(path, encoding):
    path.write_text(GOOD.replace("\n", " \n"), encoding, newline="\r\n")
    assert read_tenants(path) == [TenantEntry(Tenant("a"), DIGEST.digest())]
    path.write_text(json.dumps({"tenants": [FULL]}, indent="\t"), encoding)
    tenant = Tenant("a", 0.5, None, 200_000)
    assert read_tenants(path) == [TenantEntry(tenant, DIGEST.digest(), ("large", "007"), -2)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("    wieght: 3", "Did you mean weight?"),
        (f"    {KEY}: 3", "a field is unknown"),
        (f"  - {{name: b, key:{KEY}}}", "lacks the space"),
        (f"    key: {KEY}2", "key is given twice"),
        (f"  - {{name: b, key: c, key_sha256: {DIGEST.hexdigest()}}}", "exactly one of"),
        (f"    weight: {KEY}", "weight must be a number"),
        ("    weight: 0", "weight must be a number"),
        ("    weight: .nan", "weight must be a number"),
        ("    min_priority: 1", "0 or a negative"),
        ("    max_concurrent: 1.5", "a whole number"),
        ("    tokens_per_minute:", "a whole number"),
        ("    models:", "a list of names"),
        ("    models: []", "a list of names"),
        ("    models: large, small", "a list of names"),
        ("\tweight: 3", "it has a tab"),
        (f"    models: *{KEY}", "isn't valid YAML"),
        (f"    models: !{KEY}!x y", "isn't valid YAML"),
        (f"    models: [{KEY}\x1b]", "control character"),
        (f"  - {KEY}", "a tenant looks like"),
        ("  - {key: other}", "has no name"),
        ("  - {name: b}", "exactly one of"),
        ("  - {name: a, key: other}", "line 2 has the same name"),
        (f"  - {{name: b, key_sha256: {DIGEST.hexdigest()}}}", "line 3 has the same key"),
        (f"  - {{name: {KEY}, key: other}}", "this name is also a key"),
        (f"  - {{name: 'b {KEY}', key: other}}", "name must be"),
        ("  - {name: b, key: 0123}", "Put it in quotes"),
        ("  - {name: b, key: ''}", "printable ASCII"),
        ("  - {name: b, key: $KEY}", "aren't expanded"),
        ("  - {name: b, key: the-flags}", "also an --api-key"),
        ("  - {name: b, key: the-admins}", "the --admin-key"),
        (f"  - {{name: b, key_sha256: {KEY}}}", "64 hexadecimal"),
        (f"  - {{name: b, key_sha256: {hashlib.sha256().hexdigest()}}}", "an empty key"),
        ("tenants: []", "given twice"),
    ],
)
def test_a_mistake_is_refused_by_its_line_without_quoting_it(path, line, cause):
    path.write_text(f"{GOOD}{line}\n")
    with pytest.raises(UsageError) as refusal:
        ApiKeys(GatewaySettings(tenants=str(path), api_key=("the-flags",), admin_key="the-admins"))
    message = str(refusal.value)
    assert message.startswith(str(path))
    assert "line 4" in message
    assert cause in message
    assert "SECRET" not in "".join(traceback.format_exception(refusal.value))


def test_a_relative_path_is_fixed_where_the_command_starts(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.symlink_to("target")
    assert GatewaySettings(tenants=path.name).tenants == str(path)


def test_no_repr_has_a_key(path):
    path.write_text(GOOD)
    settings = GatewaySettings(tenants=str(path), api_key=("SECRET2",), admin_key="SECRET3")
    keys = ApiKeys(settings)
    shown = repr([settings, read_tenants(path), keys.tenants, *keys.api_keys.values()])
    assert "SECRET" not in shown


def test_a_reload_follows_swapped_links_and_outlasts_bad_files(path, caplog):
    def publish(version, text):
        """As Kubernetes does."""
        (folder := path.with_name(version)).mkdir()
        (folder / path.name).write_text(text)
        path.with_name("new").symlink_to(folder)
        path.with_name("new").rename(path.with_name("..data"))

    def settle():
        return [watcher.poll() for _ in range(3)][1:]

    applied, refused = TenantsReloaded("applied"), TenantsReloaded("refused")
    publish("1", GOOD)
    path.symlink_to(f"..data/{path.name}")
    keys = ApiKeys(GatewaySettings(tenants=str(path)))
    watcher = TenantsWatcher(keys, None)
    assert settle() == [None, None]

    publish("2", GOOD.replace(KEY, "sk-"))  # It is half written, and valid.
    assert watcher.poll() is None
    assert not keys.identify(b"sk-")
    path.write_text(GOOD.replace(KEY, "sk-new"))
    assert settle() == [applied, None]
    assert not keys.identify(KEY.encode())

    for spoil in (
        lambda: path.write_text(""),
        lambda: path.write_text("tenants:"),
        path.unlink,
        lambda: path.symlink_to("x" * 300),  # `stat` fails, as it does in a closed folder.
    ):
        spoil()
        assert settle() == [refused, refused]
        assert keys.identify(b"sk-new").tenant.name == "a"
    assert caplog.text.count("The last good tenants file stays in force") == 4

    path.unlink()
    path.write_text("tenants: []")
    assert settle() == [applied, None]
    assert not keys.identify(b"sk-new")
