"""The `mtplxd` command: reads the flags, runs a subcommand, and turns errors into one line."""

import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from mtplxd import __version__
from mtplxd.cli.flags import COMMANDS
from mtplxd.cli.parser import Parser, suggestion
from mtplxd.errors import MtplxError, missing_backend_advice, printable
from mtplxd.host import interrupts

# What people who come from other servers type first.
_ELSEWHERE = {
    "list": "models",
    "ls": "models",
    "pull": "models pull ID",
    "rm": "models remove ID",
    "remove": "models remove ID",
    "run": "chat",
    "ps": "status",
    "show": "inspect MODEL",
    "start": "serve",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model outputs characters that the locale's encoding may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    # `serve` has its own way to stop, and in `chat` Ctrl-C stops only the reply.
    if argv is None and not {"serve", "server", "chat"}.intersection(sys.argv[1:2]):
        interrupts.exit_soon_after_interrupts()
    try:
        status = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except MtplxError as error:
        return _fail(str(error), error.exit_status)
    except ImportError as error:
        if advice := missing_backend_advice(error):
            return _fail(advice, 1)
        raise
    except KeyboardInterrupt as interrupt:
        print(file=sys.stderr)
        status = 143 if isinstance(interrupt, interrupts.Terminated) else 130
        if argv is None:
            interrupts.exit_now(status)
        return status
    except BrokenPipeError:
        # The reader has left, as head(1) does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.filename is None:
            raise
        return _fail(f"{error.filename}: {error.strerror}.", 1)


def _run(arguments: list[str]) -> int:
    if arguments[:2] == ["server", "start"]:
        arguments[:2] = ["serve"]
    elif arguments[:1] == ["server"] and arguments[1:] in ([], ["-h"], ["--help"]):
        arguments = ["serve", "--help"]
    elif arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    chosen = arguments[0].replace("_", "-") if arguments else "--help"
    if chosen not in COMMANDS:
        _overview(chosen)

    parser = Parser(prog=f"mtplxd {chosen}", description=f"{COMMANDS[chosen].summary}.")
    parser.set_defaults(handler=COMMANDS[chosen].handler)
    COMMANDS[chosen].add_flags(parser)
    args = parser.parse_args(arguments[1:])

    from mtplxd.host.logs import configure_logging

    configure_logging(daemon=chosen == "serve")
    module, _, function = args.handler.partition(":")
    return getattr(importlib.import_module(f"mtplxd.cli.{module}"), function)(args) or 0


def _overview(word: str) -> NoReturn:
    """Answer a first word that is not a command: `--help`, `--version` or a mistake."""
    parser = Parser(
        prog="mtplxd",
        description="Run a local language model faster, without changing what it writes.",
        epilog="`mtplxd COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"mtplxd {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    if word in ("-h", "--help", "--version"):
        parser.parse_args([word])
    if word.startswith("-"):
        parser.error("Flags go after the command.")
    if word == "server":
        parser.error("Use `mtplxd serve` for the foreground, or `mtplxd service` for the rest.")
    if word in _ELSEWHERE:
        parser.error(f"There is no command {word!r}. Use `mtplxd {_ELSEWHERE[word]}`.")
    parser.error(f"There is no command {word!r}.{suggestion(word, COMMANDS)}")


def _fail(message: str, status: int) -> int:
    print(f"mtplxd: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return status
