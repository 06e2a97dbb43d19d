"""The shape of the source tree. import-linter checks which package may import which."""

import ast
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

SOURCE = Path(__file__).parents[2] / "src"
MOST_FILES = 15


def test_no_module_imports_itself_through_others():
    """Imports inside functions, and those for the type checker, count too."""
    graph = grimp.build_graph("kvferry", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert any(imports.values())
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for file in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(file.relative_to(SOURCE)))
    assert files
    assert {name: found for name, found in files.items() if len(found) > 1} == {}


def test_no_folder_has_too_many_files():
    files = [path for path in SOURCE.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    counts = Counter(str(file.parent.relative_to(SOURCE)) for file in files)
    assert counts
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
