"""The settings that docs/agents.md shows. The tests use no others."""

import re
import shlex
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
ADDRESS = "localhost:8000"


def blocks(title, language):
    section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.S)


def exports(title):
    return dict(re.findall(r"^export (\w+)=(.*)", blocks(title, "sh")[0], re.M))


FLAGS = shlex.split(blocks("Start the server", "sh")[0].removeprefix("kvferry serve MODEL"))
KEY = FLAGS[FLAGS.index("--api-key") + 1]
CONTEXT = int(FLAGS[FLAGS.index("--max-model-len") + 1])
