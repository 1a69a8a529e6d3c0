"""The private names of other libraries are all in one module, and they all still exist."""

import ast
import re
from pathlib import Path

import pytest

import pennylane_qntk as pq
from pennylane_qntk.support import compat

PACKAGE = Path(pq.__file__).parent
# Public in spite of their underscore.
OF_NAMED_TUPLES = {"_replace", "_make", "_fields", "_asdict", "_field_defaults"}
# What a subclass must read or override under its parent's name.
HOOKS = {"nn/quantum_layer.py": {"_initialized"}, "plugin/device.py": {"_device_options", "_debugger"}}
BY_NAME = {"getattr", "setattr", "hasattr", "delattr", "attrgetter", "methodcaller", "import_module"}


def is_private(name):
    return bool(re.match("_[a-zA-Z]", name))


def last_name(node):
    return getattr(node, "attr", getattr(node, "id", None))


def is_self(node):
    return getattr(node, "id", None) in ("self", "cls")


def defined_in(tree):
    """Yield the names that a module's code gives to functions, classes, and the attributes of its classes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr
        if isinstance(node, ast.ClassDef):
            for statement in node.body:
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    stores = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
                    yield from (each.id for each in stores if isinstance(each.ctx, ast.Store))


def private_names(tree, ours):
    """Yield the line and name of each private import, and each private attribute that is not in `ours`."""
    for node in ast.walk(tree):
        attributes, paths = [], []
        if isinstance(node, ast.Attribute):
            attributes = [node.attr]
        elif isinstance(node, ast.Call) and last_name(node.func) in BY_NAME:
            texts = [each.value for each in node.args[:2] if isinstance(each, ast.Constant)]
            attributes = [part for text in texts for part in str(text).split(".")]
        elif isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from ((node.lineno, name) for name in attributes if is_private(name) and name not in ours)
        for path in paths:
            if not path.startswith(pq.__name__) and any(map(is_private, path.split("."))):
                yield node.lineno, path


@pytest.mark.parametrize("name", compat._OBJECTS)
def test_every_lazy_name_resolves(name):
    last = re.split("[.:]", compat._OBJECTS[name])[-1]
    value = getattr(compat, name)
    assert getattr(value, "__name__", last).split(".")[-1] == last
    assert vars(compat)[name] is value


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(compat, "no_such_name")


@pytest.mark.parametrize(
    "code",
    [
        "device._rng",
        "device._rng = None",
        "self._modules",
        "torch._C.anything",
        "getattr(device, '_rng', None)",
        "operator.attrgetter('device._rng')",
        "importlib.import_module('jax._src')",
        "import jax._src.core",
        "from numpy._core import umath",
        "from torch.nn.modules.dropout import _DropoutNd",
    ],
)
def test_the_scan_sees_each_way_to_a_private_name(code):
    tree = ast.parse(code)
    assert len(list(private_names(tree, set(defined_in(tree))))) == 1


def test_no_other_module_uses_a_private_name_of_another_library():
    paths = sorted(set(PACKAGE.rglob("*.py")) - {Path(compat.__file__)})
    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8")) for path in paths}
    # A name that compat holds is another library's, even if one of our classes has such an attribute too.
    held = set(re.findall(r"\b_[a-z]\w*", Path(compat.__file__).read_text("utf-8")))
    defined = {file: set(defined_in(tree)) for file, tree in trees.items()}
    ours = OF_NAMED_TUPLES.union(*defined.values()) - held
    uses = [
        f"{file}:{line} {name}"
        for file, tree in trees.items()
        for line, name in private_names(tree, ours | defined[file] | HOOKS.get(file, set()))
    ]
    assert len(trees) > 100 and uses == []
