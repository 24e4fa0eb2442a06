"""The exceptions that the package raises for a user's mistake and for a stop signal."""

from pathlib import Path


class BurnishError(ValueError):
    """A mistake in options, data or files. The message names it and says how to fix it."""


class BurnishTypeError(BurnishError, TypeError):
    """An argument is of the wrong type."""


class Stopped(SystemExit, KeyboardInterrupt):
    """A signal stopped the run after it saved its last step. If uncaught, it exits with no traceback.

    `saved_model` is the model's folder if the signal arrived during the final save.
    """

    def __init__(
        self, signal: int, step: int = 0, checkpoint: Path | None = None, *, saved_model: Path | None = None
    ) -> None:
        self.signal, self.checkpoint, self.saved_model = signal, checkpoint, saved_model
        if checkpoint is None:
            self.summary = (
                f"stopped after saving the model in {saved_model}."
                if saved_model
                else "stopped before the first step, with nothing to save."
            )
            super().__init__(f"burnish: {self.summary}")
        else:
            self.summary = f"stopped after step {step}, which is saved in {checkpoint}."
            call = f"trainer.train(resume_from_checkpoint={str(checkpoint)!r})"
            super().__init__(f"burnish: {self.summary} To resume:\n  {call}")


class UnsupportedModelError(BurnishError):
    """transformers can run the model, but the native path would compute something different."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause
