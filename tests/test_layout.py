"""The source stays easy to enter: small packages, and one name for one idea."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
SERVER = ROOT / "server/expertd"
# Each is one idea, in several processes, backends or implementations.
SHARED_MODULES = {"__init__", "main", "service", "source", "errors", "cache"}
SHARED_CLASSES = {"Table", "Dense"}
# The SDK's own types for things that the server has too.
SDK_CLASSES = {"Expert", "ExpertdError", "Port", "Unavailable", "Worker"}


def repeated(names_and_paths):
    paths = defaultdict(list)
    for name, path in names_and_paths:
        paths[name].append(path)
    return {name for name, found in paths.items() if len(found) > 1}


def test_few_modules_are_loose_and_no_package_is_large():
    assert len(list(SERVER.glob("*.py"))) <= 3
    sizes = {init.parent: len(list(init.parent.glob("*.py"))) - 1 for init in SERVER.rglob("__init__.py")}
    assert {package: size for package, size in sizes.items() if size > 14} == {}


def test_no_two_modules_of_the_server_share_a_name():
    assert repeated((path.stem, path) for path in SERVER.rglob("*.py")) == SHARED_MODULES


def test_no_two_classes_share_a_name():
    paths = [path for folder in ("server", "kernels", "client") for path in (ROOT / folder).rglob("*.py")]
    nodes = [(node, path) for path in paths for node in ast.parse(path.read_text()).body]
    classes = ((node.name, path) for node, path in nodes if isinstance(node, ast.ClassDef))
    assert repeated(classes) == SHARED_CLASSES | SDK_CLASSES
