"""The `burnish` command. It parses options before importing torch, so help and errors appear at once."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from burnish import __version__
from burnish.cli.command import Command
from burnish.cli.launch import announce, exec_torchrun, parse_with_launch
from burnish.cli.tools import TOOL_COMMANDS
from burnish.cli.train import TRAINING_COMMANDS
from burnish.configs import TrlParser
from burnish.errors import BurnishError, Stopped
from burnish.notices import printable
from burnish.redaction import without_secrets

COMMANDS = {command.name: command for command in (*TRAINING_COMMANDS, *TOOL_COMMANDS)}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. A user's mistake prints one message, with no traceback, and gives exit status 2."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _run(_choose(words[:1]), words[1:])
    except BurnishError as error:
        print(f"burnish: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except Stopped as stop:
        print(printable(f"burnish: {stop.summary}{_resume_hint(words, stop)}"), file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("burnish: interrupted", file=sys.stderr)
        return 130


def _resume_hint(words: list[str], stop: Stopped) -> str:
    if stop.saved_model:
        return ""
    public = without_secrets(words)
    command = shlex.join(["burnish", *_resuming(public, stop.checkpoint)])
    hint = "" if public == words else ", add back the tokens and passwords that are left out here"
    return f" To go on{hint}:\n  {command}"


def _resuming(words: list[str], checkpoint: Path | None) -> list[str]:
    """Returns the command with this checkpoint in place of any that it resumed from."""
    if checkpoint is None:
        return words
    flag, kept, is_ours = "--resume_from_checkpoint", [], False
    for word in words:
        if word.startswith("--"):
            is_ours = word[2:].partition("=")[0].replace("-", "_") == flag[2:]
        if not is_ours:
            kept.append(word)
    return [*kept, flag, str(checkpoint)]


def _choose(words: list[str]) -> Command:
    parser = argparse.ArgumentParser(
        prog="burnish",
        description="Post-train language models, with TRL's flags and YAML files.",
        epilog="`burnish COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"burnish {__version__}")
    choices = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for command in COMMANDS.values():
        choices.add_parser(command.name, help=command.summary)
    return COMMANDS[parser.parse_args(words or ["--help"]).command]


def _run(command: Command, words: list[str]) -> int:
    name = f"burnish {command.name}"
    parser = TrlParser(
        command.options, prog=name, usage=f"{name} [--OPTION X ...]", description=command.summary
    )
    options = parse_with_launch(parser, words)
    announce(command.name, options)
    exec_torchrun([command.name, *words], options)
    return command.run(*options) or 0
