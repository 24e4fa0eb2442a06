"""The order of the engine's layers and of the Python package's, and what their sources may include."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENGINE = ROOT / "src/burnish"
PACKAGE = ROOT / "python/burnish"
BESIDE_SPARSE = {"model", "program", "rollout", "algo"}


def includes():
    for path in (path for path in ENGINE.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu")):
        for name in re.findall(r'^#include [<"](.*)[>"]', path.read_text(), re.MULTILINE):
            yield path.relative_to(ENGINE), name


def documented_order(heading):
    """The names in the first column of the section's first table."""
    section = (ROOT / "docs/architecture.md").read_text().partition(f"## {heading}\n")[2]
    table = section.partition("\n|")[2].partition("\n\n")[0]
    return re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)


def test_each_layer_includes_only_those_above_it():
    order = documented_order("Layers")
    assert sorted(order) == sorted(path.name for path in ENGINE.iterdir() if path.is_dir())
    used = [(path, name.split("/")[1]) for path, name in includes() if name.startswith("burnish/")]
    assert len(used) > 100
    assert [(path, layer) for path, layer in used if order.index(layer) > order.index(path.parts[0])] == []
    assert [
        (path, layer) for path, layer in used if path.parts[0] == "sparse" and layer in BESIDE_SPARSE
    ] == []


def test_nothing_includes_all_of_torch_and_nvcc_sees_none_of_it():
    assert [path for path, name in includes() if name == "torch/torch.h"] == []
    for_nvcc = [(path, name) for path, name in includes() if path.suffix in (".cu", ".cuh")]
    assert for_nvcc
    assert [(path, name) for path, name in for_nvcc if name.startswith(("ATen/", "c10/", "torch/"))] == []


def python_imports():
    """For each module of the package, the modules of it that it imports anywhere in its source."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }

    def names_in(tree):
        for node in ast.walk(tree):
            match node:
                case ast.ImportFrom(module, aliases, level):
                    assert level == 0, "the package uses absolute imports"
                    yield from (f"{module}.{alias.name}" for alias in aliases)
                case ast.Import(aliases):
                    yield from (alias.name for alias in aliases if alias.name != "burnish")
                case ast.Attribute(ast.Name("burnish"), name):
                    yield f"burnish.{name}"

    def modules_in(path):
        # The compiled libraries and attributes such as `__path__` belong to no layer.
        names = (name for name in names_in(ast.parse(path.read_text())) if re.match(r"burnish\.(?!_)", name))
        return {name if name in paths else name.rpartition(".")[0] for name in names}

    return {module: modules_in(path) - {module} for module, path in paths.items()}


def layer_of(module):
    return [*module.split("."), "__init__"][1]


def test_each_python_layer_imports_only_those_above_it():
    order, imports = documented_order("Python layers"), python_imports()
    assert sorted(order) == sorted(set(map(layer_of, imports)))
    pairs = [(module, other) for module, others in imports.items() for other in others]
    assert len(pairs) > 300
    assert [pair for pair in pairs if order.index(layer_of(pair[1])) > order.index(layer_of(pair[0]))] == []


def test_no_python_modules_import_each_other_in_a_circle():
    imports = python_imports()
    assert sorted(graphlib.TopologicalSorter(imports).static_order()) == sorted(imports)


def test_the_help_of_every_command_imports_neither_torch_nor_transformers():
    code = """
import contextlib, sys
from burnish.cli import COMMANDS, main
for words in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
sys.exit(", ".join({"torch", "transformers"} & sys.modules.keys()) or 0)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "--learning_rate" in result.stdout
