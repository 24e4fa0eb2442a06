"""An installed Burnish: its recipes, its requirements, `burnish env`, and its CMake package."""

import os
import re
import subprocess
import sys
import sysconfig
import tarfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import burnish
import burnish.cli
from burnish import BurnishError, GRPOConfig, ModelConfig, ScriptArguments, TrlParser, _sparse
from burnish.configs import RewardArguments
from burnish.installed import architecture_names, check_torch, environment, installed, recipes

ROOT = Path(__file__).parents[2]
RELEASE = ".".join(torch.__version__.split(".")[:2])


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
        "import sys, torch, burnish.cli; torch.__version__ = '2.9.1'; sys.exit(burnish.cli.main(['sft']))"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 2
    assert ended.stderr.startswith(f"burnish: error: Burnish was built for torch {RELEASE}, but torch 2.9.1")
    assert len(ended.stderr.splitlines()) == 1


def test_only_a_build_with_kernels_needs_torchs_cuda():
    check_torch({"torch": "2.11", "cuda": ""}, "2.11.1+cpu", None)
    check_torch({"torch": "2.11", "cuda": "13"}, "2.11.0", "13.1")
    for cuda in (None, "12.8"):
        with pytest.raises(BurnishError, match="with CUDA 13"):
            check_torch({"torch": "2.11", "cuda": "13"}, "2.11.0", cuda)


def test_the_metadata_pins_the_torch_of_the_build_and_bounds_every_dependency():
    assert metadata.version("burnish") == burnish.__version__
    required = [Requirement(line) for line in metadata.requires("burnish") if "extra ==" not in line]
    assert Requirement(f"torch=={RELEASE}.*") in required
    assert [one.name for one in required if not one.specifier] == []


def test_an_sdist_leaves_the_pin_to_the_build(tmp_path):
    script = f"from scikit_build_core import build; build.build_sdist({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    name = f"burnish-{burnish.__version__}"
    with tarfile.open(tmp_path / f"{name}.tar.gz") as sdist:
        assert f"{name}/tools/requirements.py" in sdist.getnames()
        headers = sdist.extractfile(f"{name}/PKG-INFO").read().decode().lower().splitlines()
    assert "dynamic: requires-dist" in headers
    assert [line for line in headers if re.match(r"requires-dist: torch\b", line)] == [
        "requires-dist: torch>=2.11"
    ]


@pytest.mark.parametrize(
    ("installed_torch", "built_torch", "words", "pin", "rebuilds"),
    [
        (None, None, [], None, False),
        ("2.11.0", "2.11", [], "2.11", False),
        ("2.11.0+cpu", "2.11", ["TORCH=2.11"], "2.11", False),
        ("2.16.0", "2.16", ["TORCH=2.11"], "2.11", True),
        ("2.16.0", "2.11", [], "2.16", True),  # The user installed another torch by hand.
    ],
)
def test_make_keeps_the_installed_torch_and_rebuilds_for_another(
    installed_torch, built_torch, words, pin, rebuilds, tmp_path
):
    for name in ("Makefile", "pyproject.toml", "tools"):
        (tmp_path / name).symlink_to(ROOT / name)
    if installed_torch:
        (tmp_path / f".venv/lib/python3.11/site-packages/torch-{installed_torch}.dist-info").mkdir(
            parents=True
        )
        (tmp_path / "build").mkdir()
        (tmp_path / "build/built_for.json").write_text(f'{{"torch": "{built_torch}"}}')
    command = ["make", "--dry-run", "build/.installed", *words]
    plan = subprocess.check_output(command, cwd=tmp_path, text=True, env={"PATH": os.environ["PATH"]})
    assert f"'torch=={pin}.*'" in plan if pin else "torch==" not in plan
    assert ("rm -rf build\n" in plan) == rebuilds


def test_the_command_prints_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        burnish.cli.main(["--version"])
    assert capsys.readouterr().out == f"burnish {burnish.__version__}\n"


def test_env_describes_this_build():
    facts = environment()
    assert facts["burnish"] == burnish.__version__
    assert facts["torch"].startswith(torch.__version__)
    assert facts["engine"].endswith("it loads")
    assert facts["disk tier"].startswith("RocksDB") == _sparse.has_disk_tier()
    (library,) = installed("libburnish.so")
    assert facts["CUDA kernels"].startswith("sm_") == (b".nv_fatbin" in library.read_bytes())


def test_env_follows_the_cpu_path_and_works_beside_the_wrong_torch():
    script = (
        "import sys, torch, burnish.cli; torch.__version__ = '2.9.1'; sys.exit(burnish.cli.main(['env']))"
    )
    lowered = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    lines = subprocess.check_output([sys.executable, "-c", script], text=True, env=lowered).splitlines()
    facts = {name: value.strip() for name, _, value in (line.partition("  ") for line in lines)}
    assert facts["CPU kernels"] == "portable"
    assert f"it does not load: Burnish was built for torch {RELEASE}, but torch 2.9.1" in facts["engine"]


def test_architectures_have_nvccs_names():
    assert architecture_names("80-real;90;120-virtual") == ["sm_80", "sm_90", "compute_90", "compute_120"]
    assert architecture_names("native") == ["native"]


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
