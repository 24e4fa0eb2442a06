"""TRL's submodules, as in `from burnish.trainer.sft_trainer import SFTTrainer`.

Each has all of the package's public names, so a trainer that is not built says what to use when it is called.
"""

import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

_STABLE = ("dpo", "grpo", "reward", "rloo", "sft")
_EXPERIMENTAL = "async_grpo bco cpo distillation gkd kto nash_md online_dpo orpo ppo prm xpo".split()  # noqa: SIM905
_MODULES = (
    *("chat_template_utils", "data_utils", "experimental", "scripts", "scripts.utils"),
    *("trainer", "trainer.callbacks", "trainer.model_config", "trainer.utils"),
    *(f"experimental.{name}" for name in _EXPERIMENTAL),
    *(f"trainer.{name}_{what}" for name in (*_STABLE, *_EXPERIMENTAL) for what in ("config", "trainer")),
)


def register(package: ModuleType, names: Collection[str]) -> None:
    class Submodule(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name not in names:
                raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
            return getattr(package, name)

    for path in (f"{package.__name__}.{each}" for each in _MODULES):
        parent, _, name = path.rpartition(".")
        sys.modules[path] = module = Submodule(path)
        module.__path__ = []
        setattr(sys.modules[parent], name, module)
