"""The order of the engine's layers, and what its sources may include."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENGINE = ROOT / "src/burnish"
BESIDE_SPARSE = {"model", "program", "rollout", "algo"}


def includes():
    for path in (path for path in ENGINE.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu")):
        for name in re.findall(r'^#include [<"](.*)[>"]', path.read_text(), re.MULTILINE):
            yield path.relative_to(ENGINE), name


def test_each_layer_includes_only_those_above_it():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    order = re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)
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
