"""What is installed: the recipes, the compiled libraries, and the description that `burnish env` prints."""

import importlib
import json
import os
import platform
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

import burnish
from burnish.errors import BurnishError

REPORTED_PACKAGES = ("transformers", "tokenizers", "huggingface_hub", "datasets", "numpy", "peft", "trl")


def installed(pattern: str) -> list[Path]:
    """The package's files that match. An editable install has a source folder and a build folder."""
    return sorted(path for folder in burnish.__path__ for path in Path(folder).glob(pattern))


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in installed("recipes/*.yaml")}


def built_for() -> dict[str, str]:
    """What cmake/install.cmake recorded about the build."""
    paths = installed("built_for.json")
    if not paths:
        raise BurnishError("Burnish's engine is not built: run `make build` or `pip install .`.")
    record: dict[str, str] = json.loads(paths[0].read_bytes())
    return record


def import_library(name: str) -> ModuleType:
    """Imports a compiled module, after checking torch: with another release it could crash."""
    import torch

    check_torch(built_for(), torch.__version__, torch.version.cuda)
    return importlib.import_module(f"burnish.{name}")


def check_torch(build: dict[str, str], version: str, cuda: str | None) -> None:
    release, its_cuda = build["torch"], build["cuda"]
    if not version.startswith(f"{release}."):
        raise BurnishError(
            f"Burnish was built for torch {release}, but torch {version} is installed: "
            f"run `pip install 'torch=={release}.*'`."
        )
    if its_cuda and its_cuda != (cuda or "").partition(".")[0]:
        raise BurnishError(
            f"Burnish was built for torch with CUDA {its_cuda}, but this torch has "
            f"{f'CUDA {cuda}' if cuda else 'none'}: install that torch, or build Burnish again "
            "beside this one with `pip install --no-build-isolation`."
        )


def environment() -> dict[str, str]:
    """Versions, devices and the contents of the build, by label. It works even if the engine cannot load."""
    import torch

    build = built_for()
    facts = {
        "burnish": burnish.__version__,
        "Python": platform.python_version(),
        "platform": platform.platform(),
        "torch": f"{torch.__version__}, " + (f"CUDA {cuda}" if (cuda := torch.version.cuda) else "no CUDA"),
    }
    for name in REPORTED_PACKAGES:
        facts[name] = next((found.version for found in distributions(name=name)), "not installed")
    kernels = ", ".join(architecture_names(build["architectures"]))
    return facts | {
        "engine": f"built for torch {build['torch']} by {build['compiler']}; {_engine_status()}",
        "CPU": f"{platform.machine()}, {os.cpu_count()} logical cores, {torch.get_num_threads()} threads",
        "CPU kernels": _cpu_kernels(),
        "CUDA kernels": f"{kernels} (nvcc {build['nvcc']})" if build["cuda"] else "none",
        **_gpus(),
        "disk tier": f"RocksDB {build['rocksdb']}" if build["rocksdb"] else "none",
    }


def architecture_names(architectures: str) -> list[str]:
    """Turns CMake's CUDA_ARCHITECTURES into nvcc's names: sm_90 is machine code, and compute_90 is PTX."""
    machine_code, ptx = [], []
    for architecture in filter(None, architectures.split(";")):
        number, _, kind = architecture.partition("-")
        if not number[0].isdigit():  # native, all or all-major
            return [architecture]
        if kind != "virtual":
            machine_code.append(f"sm_{number}")
        if kind != "real":
            ptx.append(f"compute_{number}")
    return machine_code + ptx


def _engine_status() -> str:
    try:
        import_library("_engine")
        import_library("_sparse")
    except (BurnishError, ImportError) as error:
        return f"it does not load: {error}"
    return "it loads"


def _cpu_kernels() -> str:
    """The instruction set that `choose_kernels` in ops/cpu/launch.cpp picks."""
    import torch

    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return "AVX-512 with bfloat16" if torch.cpu.get_capabilities()["avx512_bf16"] else "AVX-512"
    return "AVX2" if capability == "AVX2" else "portable"


def _gpus() -> dict[str, str]:
    import torch

    if not torch.cuda.is_available():
        return {"GPU": "Apple MPS" if torch.backends.mps.is_available() else "none"}
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        f"GPU {index}": f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.1f} GiB"
        for index, gpu in enumerate(gpus)
    }
