"""Running `kvferry check`, with copies that are sound or corrupted."""

import re
import subprocess

from tests.harness.server import KVFERRY, environment_with
from tests.models import SMOL

CHECKS = ["answers", "move", "copied blocks", "prefix reuse", "resume after a kill"]
ALL_OK = dict.fromkeys(CHECKS, "ok")

ZERO_A_LAYER = """
import sys

if sys.orig_argv[-2:] == ["kvferry.launcher", "instance"]:
    from contextlib import aclosing

    from kvferry.kv.transfer.kv_transfer import KVTransfer

    async def fetch(*args, sound=KVTransfer.fetch):
        async with aclosing(sound(*args)) as blocks:
            async for block in blocks:
                half = len(block) // 2  # The tiny models have two layers.
                block[half:] = bytes(half)
                yield block

    KVTransfer.fetch = fetch
"""


def run_check(folder, *flags, model=None, plugin=""):
    """Returns the finished process, and each check's result. `plugin` is loaded by each process."""
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(plugin)
    environment = environment_with(site)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [KVFERRY, "check", model or folder / "model", "--tokenizer", SMOL, *flags]
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment, check=False
    )
    print(done.stderr, done.stdout)
    return done, dict(re.findall(r"^(\w.*?) +(ok|FAILED|skipped) ", done.stdout, re.MULTILINE))
