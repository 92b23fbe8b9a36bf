"""What the import contracts in pyproject.toml cannot see."""

import ast
from pathlib import Path

import app


def test_views_hand_the_store_on_and_never_call_it():
    root = Path(app.__file__).parent
    views = [path for folder in ("api", "dashboard") for path in (root / folder).rglob("*.py")]
    calls = [
        f"{path.relative_to(root)}:{node.lineno}"
        for path in views
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).rpartition(".")[2] == "store"
    ]
    assert views
    assert calls == []
