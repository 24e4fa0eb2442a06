"""Opens a run's output folder for all its ranks. The first holds it, and chooses where they start."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from burnish.errors import BurnishError
from burnish.logs.files import writing
from burnish.models.saving import make_writable
from burnish.ranks.joining import Ranks
from burnish.runs.folder import Resume, choose_checkpoint, claimed
from burnish.trainers.restarts import after_restart, mark_launch, own_agent


@contextlib.contextmanager
def opened(folder: Path, ranks: Ranks, resume: Resume, *, overwrite: bool) -> Iterator[Path | None]:
    """Gives the checkpoint to go on from, if any."""
    operation = "opening output_dir"
    ranks.meet(operation)
    agents = sorted(set(ranks.gather(own_agent(), operation)) - {None})
    with contextlib.ExitStack() as held:

        def claim() -> str | None:
            make_writable(folder)
            wanted, replaces = after_restart(folder, agents, resume, overwrite)
            held.enter_context(claimed(folder, wanted, overwrite=replaces))
            if agents:
                mark_launch(folder, agents)
            checkpoint = choose_checkpoint(folder, wanted)
            return str(checkpoint) if checkpoint else None

        checkpoint = ranks.on_first(operation, claim)
        yield Path(checkpoint) if checkpoint else None


def require_shared(folder: Path, ranks: Ranks) -> None:
    """Raises unless every rank sees the first one's folder. Otherwise the first save would be the test."""
    operation = "looking for output_dir"
    probe = folder / ranks.on_first(operation, lambda: f".probe-{uuid.uuid4().hex}")

    def touch() -> None:
        with writing(probe):
            probe.touch()

    def look() -> None:
        if not probe.exists():
            raise BurnishError(
                f"Each rank saves its share of the model, but rank {ranks.launch.rank} does not see rank 0's "
                f"{folder}. Put output_dir on a file system that all the machines share."
            )

    ranks.on_first(operation, touch)
    try:
        ranks.together(operation, look)
    finally:
        if ranks.is_first:
            probe.unlink()
