import shutil
import sqlite3
from contextlib import ExitStack, closing
from unittest.mock import Mock

import pytest

from kvferry.__main__ import make_parser
from kvferry.cli.config import options
from kvferry.engines.plan import DeviceAssignment
from kvferry.gateway.response_store.backend import ResponseStoreError
from kvferry.gateway.response_store.location import checked_store, open_store
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from kvferry.launcher.checks import check_plan
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import UsageError
from tests.harness.response_store import ResponseStoreContract, complete


@pytest.fixture
def open_with(tmp_path):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            closing(open_store(ResponseStoreSettings(**settings), f"{tmp_path}/private"))
        )


class TestSqlite(ResponseStoreContract):
    pass


def test_gateways_share_the_default_store_again_after_its_folder_was_deleted(open_with, tmp_path):
    one, other = open_with(), open_with()
    complete(one, "a")
    assert other.get("a", "owner")
    shutil.rmtree(tmp_path / "private")
    complete(other, "b")
    assert one.get("b", "owner")


@pytest.mark.parametrize(
    ("change", "why"),
    [("user_version = 2", "version 2"), ("application_id = 1", "another program")],
)
def test_a_file_of_another_format_is_refused(tmp_path, change, why):
    settings = checked_store(ResponseStoreSettings(f"sqlite:{tmp_path}/db"))
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.execute(f"PRAGMA {change}")
    with pytest.raises(UsageError, match=why):
        checked_store(settings)


@pytest.mark.parametrize(
    "url",
    ["sqlite:", "sqlite::memory:", "sqlite:/no/such/folder/db", "redis://:secret/@x", "secret"],
)
def test_a_bad_location_is_refused_without_its_password(url):
    with pytest.raises(UsageError, match="--response-store") as refusal:
        checked_store(ResponseStoreSettings(url))
    assert "secret" not in str(refusal.value)


def test_gateways_on_several_nodes_need_redis(caplog):
    def check(*more):
        flags = "serve", "m", "--gateways", "2", "--host", "0.0.0.0", *more
        settings = options.load(ServeSettings, make_parser("serve").parse_args(flags), {})
        plan = Mock(assignments=[DeviceAssignment()], spare_assignments=[])
        check_plan(settings, plan, machines=2)

    check("--response-store", "redis://127.0.0.1")
    assert "Redis URL" not in caplog.text
    check()
    assert "Redis URL" in caplog.text
    with pytest.raises(UsageError, match="Redis URL"):
        check("--response-store", "sqlite:db")


def test_a_gateway_on_another_machine_has_no_store_of_its_own():
    with pytest.raises(ResponseStoreError, match="Redis URL"):
        open_store(ResponseStoreSettings(), None)
