"""Warnings about a run that do not stop it."""

import logging
import unicodedata

from burnish.ranks import current_launch


def printable(text: str) -> str:
    """Escapes control characters, so that text from a dataset cannot control the terminal."""
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) == "Cc" and letter not in "\n\t" else letter
        for letter in text
    )


def notice(message: str) -> None:
    """Logs a warning on the main process. It goes to standard error unless logging is configured."""
    if current_launch().rank == 0:
        logging.getLogger("burnish").warning("burnish: %s", printable(message))
