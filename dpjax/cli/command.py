"""The `dpjax` command. Each command imports what it needs, so that help answers at once."""

import argparse
import atexit
import contextlib
import gc
import logging
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Sequence

import argcomplete

from dpjax.cli.flags import SWEEPS, make_parser
from dpjax.cli.listing import complete, describe
from dpjax.errors import InputError
from dpjax.io.code import looking_in


class _HeldWarnings(logging.StreamHandler):
    """A log handler that holds warnings until work starts, so bad input gets one line."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("dpjax: %(message)s"))
        self.held: list[logging.LogRecord] = []
        self.holding = True

    def emit(self, record: logging.LogRecord) -> None:
        self.held.append(record)
        if not self.holding or record.levelno != logging.WARNING:
            self.show()

    def show(self) -> None:
        """Print the held records, and hold no more."""
        self.holding = False
        self.stream = sys.stderr  # the progress bar swaps it, to print above itself
        while self.held:
            super().emit(self.held.pop(0))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 on success, 1 if work failed, 2 on bad input and 130 on Ctrl-C."""
    if argv is None and set(sys.argv[1:2]) & {*SWEEPS, "report", "release"}:
        _delay_garbage_collection()
    argv = list(sys.argv[1:] if argv is None else argv)
    notes = _set_up_output()
    sys.unraisablehook = _interrupt_again
    # JAX would reserve three quarters of a GPU at its first array, however small the work.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        status = _dispatch(argv)
        notes.show()
        return status
    except InputError as error:
        return _fail(str(error), 2)
    except ModuleNotFoundError as error:
        return _fail(f"{error}; install it, or in a clone run this through scripts/env.py", 1)
    except OSError as error:
        return _fail(f"{error.strerror}: {error.filename}" if error.filename else str(error), 1)
    except KeyboardInterrupt:
        return _fail("interrupted; run the same command to continue", 130)


def _dispatch(argv: list[str]) -> int:
    """Parse the command line and run it. Return the exit status."""
    parser = make_parser()
    # This exits if the shell is asking. argcomplete takes any function, but is typed for a class.
    argcomplete.autocomplete(parser, default_completer=complete)  # type: ignore[arg-type]
    words = list(map(_spaced_if_negative, argv)) if argv[:1] == ["audit"] else argv
    # Settings may stand on both sides of a flag, which argparse's positionals cannot.
    args, rest = parser.parse_known_args(words)
    settings = getattr(args, "settings", [])
    if args.command in SWEEPS:
        settings, rest = list(map(_from_agent, settings)), list(map(_from_agent, rest))
    if rest and ("settings" not in args or any(word[:1] == "-" for word in rest)):
        parser.error(f"unrecognised arguments: {shlex.join(rest)}")
    if args.shell_completion:
        shell = args.shell_completion.removeprefix("install=")
        print(argcomplete.shellcode(["dpjax"], shell=shell))
        return 0
    if args.command is None:
        parser.print_help()
        return 0
    with looking_in(args.config_dir):
        return _run(args, settings + rest, shlex.join(["dpjax", *argv]))


def _spaced_if_negative(word: str) -> str:
    """Put a space before a number such as -1e3 or -inf, which argparse would take for a flag."""
    return f" {word}" if re.match(r"-(\.?\d|inf)", word, re.IGNORECASE) else word


def _from_agent(word: str) -> str:
    """Translate a setting from `wandb agent`, which writes N=10 as --N=10, and null as None."""
    if found := re.fullmatch(r"--([\w./]+)=(.*)", word, re.DOTALL):
        key, value = found.groups()
        return f"{key}={'null' if value == 'None' else value}"
    return word


def _run(args: argparse.Namespace, settings: list[str], command: str) -> int:
    """Import and run the chosen command, and return its exit status."""
    if args.command == "list":
        print(describe(args.name, args.config_dir))
    elif args.command in SWEEPS:
        from dpjax.cli import sweeps

        return sweeps.main(args, settings, command)
    elif args.command == "compare":
        from dpjax.cli.sweeps import compare

        compare(args, settings)
    elif args.command == "report":
        from dpjax.sweep.report import report
        from dpjax.sweep.style import Style

        style = Style.from_flags(args.style, args.width, args.name)
        return report(args.out, args.config_dir, style, x=args.x, y=args.y, by=args.by)
    elif args.command == "reproduce":
        from dpjax.cli.reproduce import reproduce

        return reproduce(settings)
    elif args.command == "release":
        from dpjax.cli.release import release

        print(release(args.family, settings))
    elif args.command == "predict":
        from dpjax.cli.predict import predict

        predict(args)
    elif args.command == "store":
        from dpjax.cli.store import store_command

        store_command(args.action, args.file, settings)
    elif args.command == "budget":
        from dpjax.cli.budget import budget

        print(budget(args.name))
    elif args.command == "audit":
        from dpjax.cli.audit import audit_command

        return audit_command(args, settings)
    elif args.command == "falsify":
        from dpjax.falsify.run import falsify

        return falsify(settings, args.config_dir, args.list)
    else:
        from dpjax.cli import text

        getattr(text, args.command)(args)
    return 0


def _delay_garbage_collection() -> None:
    """Skip the collector's searches of the objects that start-up makes.

    Imports and tracing make about a million objects that all stay. Searching them would be a third
    of a short command such as `dpjax report`.
    """
    usual = gc.get_threshold()

    def resume(*_: object) -> None:
        gc.callbacks.remove(resume)
        gc.freeze()
        gc.set_threshold(*usual)

    gc.callbacks.append(resume)
    gc.set_threshold(10**6)
    atexit.register(gc.freeze)  # which spares the last search, at exit


def _set_up_output() -> _HeldWarnings:
    """Send dpjax's log to standard error, and return its handler."""
    notes, log = _HeldWarnings(), logging.getLogger("dpjax")
    log.handlers, log.propagate = [notes], False
    log.setLevel(logging.INFO)
    # XLA logs a page of false alarms about CPU features for each program it reads from its cache.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a column's name, in an ASCII locale
    return notes


def _interrupt_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Raise a Ctrl-C again if Python dropped it, as it does in JAX's collector callback."""
    if unraisable.exc_type is not KeyboardInterrupt:
        return sys.__unraisablehook__(unraisable)
    while True:
        with contextlib.suppress(KeyboardInterrupt):  # on a busy machine it may come back here
            return threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()


def _fail(message: str, status: int) -> int:
    """Print an error as one line, and return the status."""
    print("dpjax: error:", " ".join(message.splitlines()), file=sys.stderr)
    return status
