"""The first stage, which finds the device, the path in use and the versions."""

from collections.abc import Iterator

from burnish.check.worker import Check, Job, Result
from burnish.installed import environment


def checks(job: Job) -> Iterator[Check]:
    """Each imports the engine for itself, so that the versions are reported even if it does not load."""

    def versions(name: str) -> Result:
        return Result(name, "passed", facts={"environment": environment()})

    def chosen_device() -> str:
        from burnish import _engine

        return "cpu" if job.use_cpu else _engine.best_device()

    def path(name: str) -> Result:
        from burnish import _engine

        return Result(name, "passed", facts={"path": _engine.fused_path(chosen_device())})

    yield Check("versions", versions)
    yield Check("device", lambda name: Result(name, "passed", facts={"device": chosen_device()}))
    yield Check("kernels for the device", path)
