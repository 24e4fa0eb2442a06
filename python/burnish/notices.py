"""Things that a user should know about a run, though they do not stop it."""

import logging
import unicodedata

from burnish.ranks import current_launch


def printable(text: str) -> str:
    """With control characters spelled out, so that a user's data cannot drive the terminal."""
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) == "Cc" and letter not in "\n\t" else letter
        for letter in text
    )


def notice(message: str) -> None:
    """The first rank logs one line as a warning, which reaches stderr unless logs are sent elsewhere."""
    if current_launch().rank == 0:
        logging.getLogger("burnish").warning("burnish: %s", printable(message))
