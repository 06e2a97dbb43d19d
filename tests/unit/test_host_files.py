"""Files that the host cleans away or has no room for."""

import asyncio
import os
import sys

import pytest

from kvferry.engines.vllm.command import Command
from kvferry.engines.vllm.process import VllmProcess
from kvferry.observe import logs
from kvferry.protocol.errors import EngineError
from kvferry.rpc.socket_file import make_private_folder


def test_the_log_rotates_and_keeps_four_old_files(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_FILE_BYTES", 4)
    file = logs._RotatingFile(tmp_path / "log")
    for number in range(13):
        file.write(b"%x\n" % number)
    found = [path.read_text().replace("\n", "") for path in sorted(tmp_path.iterdir())]
    assert found == ["c", "ab", "89", "67", "45"]


def test_a_folder_whose_name_another_user_has_taken_isnt_used(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="another user"):
        make_private_folder(tmp_path)


def test_a_vllm_whose_sockets_are_deleted_counts_as_dead(tmp_path):
    (socket := tmp_path / "connector").touch()
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    process = VllmProcess(Command(sleeper, dict(os.environ), has_our_sampler=False, socket=socket))
    try:
        asyncio.run(process.check())
        socket.unlink()
        with pytest.raises(EngineError, match="were deleted"):
            asyncio.run(process.check())
    finally:
        asyncio.run(process._child.stop())
