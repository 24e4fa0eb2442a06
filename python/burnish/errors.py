"""The error that the package raises for a user's mistake."""


class BurnishError(ValueError):
    """A mistake in options, data or files. The message names it and says how to mend it."""
