"""The errors that the package raises: for a user's mistake, and for a run that was told to stop."""

from pathlib import Path


class BurnishError(ValueError):
    """A mistake in options, data or files. The message names it and says how to mend it."""


class Stopped(SystemExit, KeyboardInterrupt):
    """A signal stopped the run, which saved its last step. Uncaught, it ends a script with no traceback."""

    def __init__(self, signal: int, step: int, checkpoint: Path | None) -> None:
        self.signal, self.checkpoint = signal, checkpoint
        if checkpoint is None:
            self.summary = "stopped before the first step, with nothing to save."
            super().__init__(f"burnish: {self.summary}")
        else:
            self.summary = f"stopped after step {step}, which is saved in {checkpoint}."
            call = f"trainer.train(resume_from_checkpoint={str(checkpoint)!r})"
            super().__init__(f"burnish: {self.summary} To go on:\n  {call}")
