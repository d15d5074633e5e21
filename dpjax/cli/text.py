"""`dpjax sanitize` and `dpjax ask`: the trusted side of private question answering."""

import argparse
import collections
import dataclasses
import logging
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from dpjax import lm, text
from dpjax.cli.text_noise import (
    adds_noise,
    charge_plain_text,
    check_noise,
    explain_noise,
    noisy_text,
)
from dpjax.errors import InputError, count
from dpjax.io.documents import read_text
from dpjax.io.progress import progress_bar
from dpjax.lm.client import escape_special_tokens
from dpjax.privacy.ledger import private_words, state_folder
from dpjax.text.reading import chunk_of
from dpjax.text.redaction.names import TAGGER
from dpjax.text.redaction.protected import origins
from dpjax.text.redaction.rules import read_kinds, read_rules
from dpjax.text.redaction.spans import KINDS, NAMES
from dpjax.text.vocabulary import printable

log = logging.getLogger("dpjax")


@dataclasses.dataclass
class _Preview:
    """A chat that prints each message as it would be sent. A reply is the model's own text."""

    to_server: bool
    name: str = "preview"
    sent: int = 0

    def reply(self, prompt: str, max_tokens: int) -> str:
        self.sent += 1
        shown = escape_special_tokens(prompt) if self.to_server else prompt
        print(f"===== message {self.sent} =====\n{shown}")
        return f"(the reply to message {self.sent})"


def sanitize(args: argparse.Namespace) -> None:
    """Print a file's text as it may be sent, or with --dry-run list what is found in it."""
    check_noise(args)
    _check_stand_ins(args)
    if args.dry_run and not _uses_stand_ins(args):
        raise InputError("--dry-run lists the stand-ins, and --protect none makes none")
    if args.attack and (args.dry_run or not adds_noise(args) or args.mechanism == "laplace"):
        raise InputError("--attack needs --epsilon, and a draw by exponential or truncated")
    document = read_text(args.file)
    hidden = _with_stand_ins(args, document)
    if hidden and args.dry_run:
        _print(_found_table(hidden))
        return
    if not adds_noise(args):
        charge_plain_text(args, document, bool(hidden))
        _print(printable(hidden.text if hidden else document), end="")
        return
    tokens, release = noisy_text(args, document, remember=False)
    sent = _covered(release, tokens, hidden)
    if args.release is None:
        saving = "" if hidden else " Save one with --release PATH."
        log.info("Each run draws new noise, and spends epsilon again.%s", saving)
    if args.attack:
        _report(text.leaks(release, document, hidden.spans if hidden else None), bool(hidden))
    _print(sent.text, end="")


def ask(args: argparse.Namespace) -> None:
    """Have a reader answer from the text as it may be sent, and print the restored answer."""
    check_noise(args)
    _check_stand_ins(args)
    question = args.question.strip()
    if not question:
        raise InputError("the question is empty")
    top = None if args.top is None else count("top", args.top)
    document, reader = read_text(args.file), _reader(args)
    chunk = chunk_of(reader) if args.chunk is None else count("chunk", args.chunk)
    hidden = _with_stand_ins(args, document, question)
    release, restore = _to_send(args, document, hidden)
    question = hidden.question if hidden else question
    if args.dry_run:
        _use_utf8()
        if hidden:
            print(_found_table(hidden))
        if isinstance(reader, text.ModelReader):
            reader.chat = _Preview(args.server is not None)
            text.read(release, question, reader, chunk=chunk, top=top)
            if len(release.tokens) > chunk and not (args.chunk or top or reader.trained):
                log.info("If the model's context holds all of this text, it goes in one message.")
        else:
            _print(printable(release.text))
        log.info("Nothing was sent. Without --dry-run, the same command sends this very text.")
        return
    chunks = min(math.ceil(len(release.tokens) / chunk), top or math.inf)
    with progress_bar("reading", int(chunks), "chunks") as advance:
        answer = text.read(
            release,
            question,
            reader,
            chunk=args.chunk,
            top=top,
            journal=state_folder(),
            progress=advance,
        )
    if not answer:
        log.warning("the reader found no answer")
    if (restored := restore(answer)) != answer:
        log.info("Before restoration: %s", printable(" ".join(answer.split())))
    _print(printable(re.sub(r"\r\n?|[\v\f]", "\n", restored)))


def _to_send(
    args: argparse.Namespace, document: str, hidden: text.Protected | None
) -> tuple[text.Release, Callable[[str], str]]:
    """Return what the reader gets, and the way back from its answer."""
    if not adds_noise(args):
        vocabulary = charge_plain_text(args, document, bool(hidden))
        tokens = vocabulary.encode(hidden.text if hidden else document)
        return text.Release(tokens, vocabulary, "none", None), hidden.restore if hidden else str
    tokens, release = noisy_text(args, document, remember=True)
    sent = _covered(release, tokens, hidden)
    if hidden:
        return sent, lambda answer: hidden.restore(answer, sent)
    return sent, lambda answer: text.restore(answer, sent, tokens)


def _covered(
    release: text.Release, clean: np.ndarray, hidden: text.Protected | None
) -> text.Release:
    """Return a draw with any stand-ins put in, and print the guarantee that it then has."""
    unchanged = release.tokens == clean
    if hidden:
        places = origins(hidden, release.vocabulary, clean)
        release, unchanged = hidden.cover(release), unchanged[places[places >= 0]]
    explain_noise(release, unchanged, bool(hidden))
    return release


def _reader(args: argparse.Namespace) -> text.Reader:
    """Return the reader that the flags ask for."""
    for flag in args.for_server if args.server is None else ():
        log.warning("%s has no effect without --server", flag)
    if args.reader != "model":
        if (
            args.server
            or (args.dry_run and not _uses_stand_ins(args))
            or (args.model and args.reader != "span")
        ):
            which = "with no model" if args.reader == "extractive" else "with its own model"
            raise InputError(f"the {args.reader} reader runs here, {which}, and sends nothing")
        if args.answer_tokens is not None or (args.memory_tokens and args.reader == "span"):
            raise InputError(
                f"the {args.reader} reader writes no tokens, so it takes no limit on them"
            )
        if not args.thinking:
            raise InputError(f"the {args.reader} reader does not think; leave out --no-thinking")
        if args.reader == "extractive":
            return text.ExtractiveReader()
        return text.SpanReader(*filter(None, [args.model]))
    if args.server is None:
        chat: lm.Chat = lm.Local(args.model or lm.DEFAULT_MODEL, thinking=args.thinking)
    elif args.model is None:
        raise InputError("--server needs --model, the model's name there")
    else:
        chat = lm.Server(
            args.server,
            args.model,
            timeout=args.timeout,
            retries=args.retries,
            thinking=args.thinking,
        )
    return text.ModelReader(
        chat, memory_tokens=args.memory_tokens, answer_tokens=args.answer_tokens
    )


def _report(found: text.Leaks, replaced: bool) -> None:
    """Say what the attack recovered."""
    alone, context, spans, once, repeated = ("none" if math.isnan(x) else f"{x:.0%}" for x in found)
    log.info(
        "%s attacker recovers %s of the tokens one by one, and %s with a language model. Of the "
        "%s it recovers %s: %s of the values that occur once, and %s of the repeated ones.",
        "Without the stand-ins, an" if replaced else "An",
        *(alone, context, "replaced spans" if replaced else "names and long numbers"),
        *(spans, once, repeated),
    )


def _use_utf8() -> None:
    """Write UTF-8 to a file or a pipe, whatever the locale."""
    if hasattr(sys.stdout, "reconfigure") and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")


def _print(content: str, end: str = "\n") -> None:
    """Print a result. On a terminal it always ends its line."""
    _use_utf8()
    print(content, end="\n" if sys.stdout.isatty() else end)


def _uses_stand_ins(args: argparse.Namespace) -> bool:
    """Return whether values are replaced, as they are unless the user says otherwise."""
    return "none" not in args.protect


def _rule_files(args: argparse.Namespace) -> list[Path]:
    """Return the files that --protect names."""
    return [Path(each).expanduser() for each in args.protect if each not in ("auto", "none")]


def _check_stand_ins(args: argparse.Namespace) -> None:
    """Refuse the flags for stand-ins that do not fit, before any model is loaded."""
    if not _uses_stand_ins(args):
        if set(args.protect) != {"none"} or args.kinds is not None or args.tagger:
            raise InputError(
                "--protect none replaces nothing, so it takes no other --protect, --kinds or "
                "--tagger; to replace only your own terms, give --protect FILE --kinds none"
            )
        return
    kinds = read_kinds(KINDS if args.kinds is None else args.kinds)
    if not read_rules(_rule_files(args)).hide and not kinds:
        raise InputError("--kinds leaves nothing to look for; give terms with --protect FILE")
    if args.tagger and kinds.isdisjoint(NAMES):
        raise InputError("--tagger finds names, and --kinds asks for none")
    if args.release and not args.release.exists():
        raise InputError(
            "a saved release has no stand-ins, so it would show the values; leave out --release, "
            "or give --protect none for noise alone"
        )


def _with_stand_ins(
    args: argparse.Namespace, document: str, question: str = ""
) -> text.Protected | None:
    """Return the texts with stand-ins. A document always gets the same, so none are stored."""
    if not _uses_stand_ins(args):
        return None
    key = jax.random.wrap_key_data(jax.numpy.asarray(private_words(document)), impl="threefry2x32")
    size = len(document + question)
    with progress_bar("finding names", size, "characters", lazy=True) as advance:
        hidden = text.protect(
            key,
            document,
            question,
            terms=_rule_files(args),
            kinds=args.kinds,
            tagger=args.tagger or TAGGER,
            progress=advance,
        )
    kinds = collections.Counter(span.kind for span in hidden.spans).most_common()
    counts = ", ".join(f"{number} {kind}" for kind, number in kinds)
    log.info(
        "Spans with stand-ins: %d%s. What was not found is not replaced. "
        "Suspicious words left: %d%s.",
        len(hidden.spans),
        f" ({counts})" if counts else "",
        len(hidden.suspicious),
        "" if args.dry_run else "; --dry-run lists both",
    )
    return hidden


def _found_table(hidden: text.Protected) -> str:
    """Return the list of values and of suspicious words, which is as private as the text."""
    kinds = dict(zip(hidden.stand_ins, (span.kind for span in hidden.spans), strict=True))
    times = collections.Counter(hidden.stand_ins)
    rows = [("kind", "times", "stand-in", "value")]
    for made, value in hidden.table.items():
        shown = " ".join(value.split())
        rows.append((kinds.get(made, "in the question"), str(times[made] or 1), made, shown))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["===== found, and replaced ====="]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if hidden.suspicious:
        lines += ["===== suspicious, and not replaced =====", ", ".join(hidden.suspicious)]
    hint = "To add a value, put it on a line of a file for --protect. To keep one, put ! before it."
    return printable("\n".join([*lines, hint]))
