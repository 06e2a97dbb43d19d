import os
import re
import subprocess

from tests.harness.server import KVFERRY


def test_the_demo_runs_under_a_long_tmpdir_and_its_log_stays_out_of_its_story(tmp_path):
    (folder := tmp_path / ("long" * 25)).mkdir()
    environment = os.environ | {"TMPDIR": str(folder)}
    command = [KVFERRY, "demo", "--engine", "sim"]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=environment)
    first_logged = re.search(r"(?s)First, undisturbed.*?(.)\d{4}-\d\d-\d\d \d\d:", output)
    assert first_logged[1] == "\n"
    assert "[SIGKILL to" in first_logged[0]
    assert re.search(r"(?m)^[\d :-]+ WARNING \S+ death", output)
    assert not re.search(r"[^\n]\d{4}-\d\d-\d\d \d\d:", output)
