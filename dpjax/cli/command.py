"""The `dpjax` command. Each command imports what it needs, so that help answers at once."""

import atexit
import gc
import logging
import os
import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any

from dpjax.cli.flags import make_parser
from dpjax.cli.sweep_flags import agents_settings, flags_of
from dpjax.errors import InputError
from dpjax.io.code import looking_in

_SWEEPS = ("run", "tune", "solve")


class _Notes(logging.StreamHandler):
    """Holds warnings until work starts, so that bad input gets one line and no more."""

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
        self.holding = False
        self.stream = sys.stderr  # the progress bar swaps it, to print above itself
        while self.held:
            super().emit(self.held.pop(0))


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 on success, 1 if work failed, 2 on bad input and 130 on Ctrl-C."""
    if argv is None and set(sys.argv[1:2]) & {*_SWEEPS, "report", "release"}:
        _put_collecting_off()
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
    parser = make_parser()
    words = argv
    if argv and argv[0] in _SWEEPS:
        words = agents_settings(argv, list(flags_of(parser, argv[0])))
        words = words[1:] if words[1:2] in (["-sc"], ["--shell-completion"]) else words
    # Settings may stand on both sides of a flag, which argparse's positionals cannot.
    args, rest = parser.parse_known_args(words)
    if rest and ("settings" not in args or any(word[:1] == "-" for word in rest)):
        parser.error(f"unrecognised arguments: {shlex.join(rest)}")
    if args.shell_completion:
        from dpjax.cli.complete import completion

        print(completion(args.shell_completion, parser))
        return 0
    if args.command is None:
        parser.print_help()
        return 0
    with looking_in(args.config_dir):
        return _run(args, getattr(args, "settings", []) + rest, shlex.join(["dpjax", *argv]))


def _run(args: Any, settings: list[str], command: str) -> int:
    if args.command == "list":
        from dpjax.cli.listing import describe

        print(describe(args.name, args.config_dir))
    elif args.command in _SWEEPS:
        from dpjax.cli import sweeps

        return sweeps.main(args, settings, command)
    elif args.command == "compare":
        from dpjax.cli.compare import compare

        compare(args, settings)
    elif args.command == "report":
        from dpjax.sweep.report import report
        from dpjax.sweep.style import Style

        style = Style(args.style, args.width)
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


def _put_collecting_off() -> None:
    """Imports and tracing make a million objects that all stay, and searching them is slow."""
    usual = gc.get_threshold()

    def keep_them(*_: Any) -> None:
        gc.callbacks.remove(keep_them)
        gc.freeze()
        gc.set_threshold(*usual)

    gc.callbacks.append(keep_them)
    gc.set_threshold(10**6)
    atexit.register(gc.freeze)


def _set_up_output() -> _Notes:
    notes, log = _Notes(), logging.getLogger("dpjax")
    log.handlers, log.propagate = [notes], False
    log.setLevel(logging.INFO)
    # XLA logs a page of false alarms about CPU features for each program it reads from its cache.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a column's name, in an ASCII locale
    return notes


def _interrupt_again(unraisable: Any) -> None:
    """Python drops a Ctrl-C that lands in a garbage collector's callback, and JAX has one."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(unraisable)


def _fail(message: str, status: int) -> int:
    print("dpjax: error:", " ".join(message.splitlines()), file=sys.stderr)
    return status
