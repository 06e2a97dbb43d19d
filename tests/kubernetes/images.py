"""What the node runs in place of images: copies of the source, on this Python and its packages."""

import ast
import compileall
import json
import shutil
import sys
from pathlib import Path

import yaml

from tests.kubernetes.control_plane import CHART, ROOT, TOOLS

REPOSITORY = "registry.example/kvferry"
ADDED_FIELD = "added_later"

_RECORDS = {"messages.py": "Message", "control.py": "Call"}


def build_images(folder):
    """The tag `current` is this source, and in `next` every message has one more field."""
    current, following = folder / "current", folder / "next"
    shutil.copytree(ROOT / "src/kvferry", current / "kvferry")
    compileall.compile_dir(current, quiet=1)
    shutil.copytree(current, following)
    for name, base in _RECORDS.items():
        _add_field(following / "kvferry/protocol" / name, base)

    python = {path: path for path in (sys.prefix, sys.base_prefix)}
    variables = {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "PYTHONPATH": "/opt/kvferry",
        "HOME": "/home/vllm",
    }
    images = {
        f"{REPOSITORY}:{source.name}": {
            "folders": python | {"/opt/kvferry": str(source)},
            "env": variables,
        }
        for source in (current, following)
    }
    redis = yaml.safe_load((CHART / "values.yaml").read_text())["redis"]["image"]
    images[redis] = {"folders": {str(TOOLS): str(TOOLS)}, "env": {"PATH": f"{TOOLS}/bin"}}
    (folder / "images.json").write_text(json.dumps(images))


def _add_field(file, base):
    module = ast.parse(file.read_text())
    classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
    records = [node for node in classes if base in map(ast.unparse, node.bases)]
    assert records
    for record in records:
        record.body += ast.parse(f"{ADDED_FIELD}: str = 'from the next release'").body
    proof = f"print({records[0].name}.__struct_fields__, flush=True)"  # It goes to the pod's log.
    file.write_text(f"{ast.unparse(module)}\n{proof}\n")
