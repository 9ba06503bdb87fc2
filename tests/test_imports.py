"""What the sources may import and use, beyond the layers that import-linter checks."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import autopar

ROOT = Path(__file__).parents[1]
FILES = sorted((ROOT / "autopar").rglob("*.py"))


def nodes(node):
    """All that runs: blocks under ``if TYPE_CHECKING`` are left out."""
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    yield node
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from nodes(child)


def imports(file, at_top=False):
    tree = ast.parse(file.read_text(encoding="utf-8"))
    for node in tree.body if at_top else nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.parents[node.level - 1].relative_to(ROOT).parts if node.level else ()
            yield from (".".join(filter(None, (*package, node.module, alias.name))) for alias in node.names)


def test_the_solver_sees_only_numbers():
    packages = {name.partition(".")[0] for file in (ROOT / "solver").rglob("*.py") for name in imports(file)}
    assert "pulp" in packages and not packages & {"torch", "autopar"}


def test_private_torch_is_used_in_one_place():
    wrong = []
    for file in (file for file in FILES if file.parent.name != "compat"):
        tree = ast.parse(file.read_text(encoding="utf-8"))
        attributes = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        # Operators are named by ATen, and some of those names begin with an underscore.
        private = [n for n in (*imports(file), *attributes) if re.match(r"torch(?!\.ops\.)(\.\w+)*\._[a-zA-Z]", n)]
        wrong += [f"{file.relative_to(ROOT)} uses {name}" for name in private]
    assert wrong == []


def test_only_the_command_line_and_its_trainer_need_transformers():
    users = {file for file in FILES for name in imports(file, at_top=True) if name.startswith("transformers")}
    assert users == {ROOT / "autopar/frontends/cli/huggingface.py", ROOT / "autopar/frontends/trainers/trainer.py"}


def test_no_class_name_has_two_meanings():
    trees = (ast.parse(file.read_text(encoding="utf-8")) for file in FILES)
    names = Counter(n.name.lstrip("_") for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_module_lies_outside_the_rooms_and_strategies_keeps_its_path():
    from autopar.strategies import manual

    assert manual is autopar.strategies.manual
    assert {file.name for file in (ROOT / "autopar").glob("*.py")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("name", autopar.__all__)
def test_every_export_loads_and_is_known_to_type_checkers(name):
    assert getattr(autopar, name) is not None
    assert f"import {name} as {name}\n" in (ROOT / "autopar" / "__init__.py").read_text()


def test_no_module_takes_the_place_of_a_name_in_its_package():
    """Importing ``a.b`` sets ``b`` in ``a``, over whatever the package's own code means by it."""
    for path in (each for each in FILES if each.name == "__init__.py"):
        package, names = ".".join(path.parent.relative_to(ROOT).parts), set()
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module != package:
                names.update(alias.asname or alias.name for alias in node.names)
            names.add(getattr(node, "name", None))
        assert not names & {each.stem for each in path.parent.iterdir()}, package
