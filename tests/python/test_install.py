"""What an installed Burnish gives: recipes by name, a sentence for the wrong torch, and a CMake package."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from burnish import BurnishError, GRPOConfig, ModelConfig, ScriptArguments, TrlParser
from burnish.configs import RewardArguments
from burnish.installed import check_torch, installed, recipes

ROOT = Path(__file__).parents[2]


def parse(name):
    parser = TrlParser((GRPOConfig, ModelConfig, ScriptArguments, RewardArguments))
    return parser.parse_args_and_config(["--config", str(name)])


def test_a_shipped_recipe_goes_by_its_name_unless_a_file_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert sorted(recipes()) == sorted(path.stem for path in (ROOT / "recipes").iterdir())
    expected = parse(ROOT / "recipes/gsm8k_grpo.yaml")
    assert parse("gsm8k_grpo") == parse("gsm8k_grpo.yaml") == expected
    Path("gsm8k_grpo.yaml").write_text("seed: 7")
    assert parse("gsm8k_grpo.yaml")[0].seed == 7
    with pytest.raises(BurnishError, match=r"The shipped recipes are .*gsm8k_grpo"):
        parse("gsm8k")


def test_the_wrong_torch_gets_a_sentence():
    script = (
        "import sys, torch, burnish.cli; torch.__version__ = '2.9.1'; sys.exit(burnish.cli.main(['check']))"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 2
    assert ended.stderr.startswith("burnish: error: Burnish was built for torch 2.11, but torch 2.9.1")
    assert len(ended.stderr.splitlines()) == 1


def test_only_a_build_with_kernels_needs_torchs_cuda():
    check_torch({"torch": "2.11", "cuda": ""}, "2.11.1+cpu", None)
    check_torch({"torch": "2.11", "cuda": "13"}, "2.11.0", "13.1")
    for cuda in (None, "12.8"):
        with pytest.raises(BurnishError, match="with CUDA 13"):
            check_torch({"torch": "2.11", "cuda": "13"}, "2.11.0", cuda)


def test_types_are_shipped():
    assert installed("py.typed")
    assert installed("_engine.pyi")


def test_another_project_finds_the_package_and_trains_with_no_python(tmp_path):
    if not (ROOT / "build/cmake_install.cmake").exists():
        pytest.skip("there is no build folder to install from: run `make build`")
    cmake, prefix, build = (
        Path(sysconfig.get_path("scripts"), "cmake"),
        tmp_path / "prefix",
        tmp_path / "build",
    )
    for words in (
        ["--install", ROOT / "build", "--prefix", prefix],
        ["-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ):
        subprocess.run([cmake, *words], check=True)
    lines = subprocess.check_output([build / "counting"], text=True, env={}).splitlines()
    first, last = (float(line.split()[-1]) for line in (lines[0], lines[-1]))
    assert first < 0.5 < 0.9 < last
    assert "python" not in " ".join(
        line.split()[0]
        for line in subprocess.check_output(["ldd", build / "counting"], text=True).splitlines()
    )
