"""Lists the project's requirements, including those that depend on the installed release of torch.

The build backend uses `Provider`. The Makefile runs this file before anything is installed,
so it uses only the standard library.
"""

import argparse
import tomllib
from importlib.metadata import version
from pathlib import Path
from typing import Any

# Each release of FBGEMM is built for one release of torch. There is none yet for torch 2.15 or later.
FBGEMM_FOR_TORCH = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}


def for_installed_torch() -> dict[str, Any]:
    """Additions to pyproject.toml. LibTorch's C++ ABI changes with each release, so a wheel pins one."""
    release = ".".join(version("torch").split(".")[:2])
    fbgemm = FBGEMM_FOR_TORCH.get(release)
    peers = [f"fbgemm-gpu-cpu=={fbgemm}.*; platform_system == 'Linux'"] if fbgemm else []
    return {"dependencies": [f"torch=={release}.*"], "optional-dependencies": {"test": peers, "bench": peers}}


class Provider:
    """scikit-build-core's hooks for dynamic metadata. An sdist gets no pin, since it suits any torch."""

    def build_state(self, state: str) -> None:
        self.is_sdist = state == "sdist"

    def dynamic_metadata(self, _settings: object, _project: object) -> dict[str, Any]:
        return {"dependencies": [], "optional-dependencies": {}} if self.is_sdist else for_installed_torch()

    def dynamic_wheel(self, _settings: object) -> dict[str, bool]:
        return {"dependencies": True, "optional-dependencies": True}


def main() -> None:
    parser = argparse.ArgumentParser(description="Print what building and running Burnish require.")
    parser.add_argument("extra", nargs="?", help="also print this extra, for the torch that is installed")
    extra = parser.parse_args().extra
    pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
    lines = pyproject["build-system"]["requires"] + pyproject["project"]["dependencies"]
    if extra:
        added = for_installed_torch()
        lines += added["dependencies"] + added["optional-dependencies"].get(extra, [])
        lines += pyproject["project"]["optional-dependencies"][extra]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
