"""Things that a user should know about a run, though they do not stop it."""

import logging


def notice(message: str) -> None:
    """Logs one line as a warning, which reaches stderr unless the program sends logs elsewhere."""
    logging.getLogger("burnish").warning("burnish: %s", message)
