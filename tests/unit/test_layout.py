"""The package stays easy to find one's way in. `make lint` checks its imports."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "charm_gpusched"
SOURCES = sorted(PACKAGE.rglob("*.py"))


def test_no_folder_has_more_than_15_files():
    files = [path for path in PACKAGE.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    ((folder, count),) = Counter(path.parent for path in files).most_common(1)
    assert count <= 15, folder


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef)
    )
    assert names["Pool"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    paths = [f"{path}/" for path in (*PACKAGE.rglob("*"), *(ROOT / "tests").rglob("*"))]
    assert "api/pool.py" in named
    assert [n for n in named if not any(p.endswith(f"/{n.rstrip('/')}/") for p in paths)] == []
