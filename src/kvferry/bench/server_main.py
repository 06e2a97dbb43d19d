"""The `kvferry` command as a benchmark's child process, which ends when the benchmark does."""

import runpy

from kvferry.processes import follow_parent

if __name__ == "__main__":
    follow_parent().close()
    runpy.run_module("kvferry", run_name="__main__")
