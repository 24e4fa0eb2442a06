"""Things that a user should know about a run, though they do not stop it."""

import logging
import unicodedata


def printable(text: str) -> str:
    """With control characters spelled out, so that a user's data cannot drive the terminal."""
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) == "Cc" and letter not in "\n\t" else letter
        for letter in text
    )


def notice(message: str) -> None:
    """Logs one line as a warning, which reaches stderr unless the program sends logs elsewhere."""
    logging.getLogger("burnish").warning("burnish: %s", printable(message))
