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

from dpjax import lm, text
from dpjax.cli.text_noise import charge_plain_text, check_noise, noisy_text
from dpjax.errors import InputError, count
from dpjax.io.documents import read_text
from dpjax.io.progress import progress_bar
from dpjax.lm.client import escape_special_tokens
from dpjax.privacy.ledger import private_words, state_folder
from dpjax.text.reading import chunk_of
from dpjax.text.redaction.names import TAGGER
from dpjax.text.redaction.rules import read_rules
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
    check_noise(args)
    check_protection(args)
    if args.dry_run and not args.protect:
        raise InputError("--dry-run lists what --protect finds; give that too")
    if args.attack and (args.dry_run or args.epsilon == math.inf or args.mechanism == "laplace"):
        raise InputError("--attack needs a draw by exponential or truncated")
    document = read_text(args.file)
    hidden = protected(args, document)
    if hidden and args.dry_run:
        return _print(found_table(hidden))
    if hidden and args.epsilon == math.inf:
        charge_plain_text(args, document)
        return _print(printable(hidden.text), end="")
    _, release = noisy_text(args, document, remember=False)
    if args.release is None:
        saving = "" if hidden else " Save one with --release PATH."
        log.info("Each run draws new noise, and spends epsilon again.%s", saving)
    if args.attack:
        _report(text.leaks(release, document, hidden.spans if hidden else None), bool(hidden))
    _print((hidden.cover(release) if hidden else release).text, end="")


def ask(args: argparse.Namespace) -> None:
    check_noise(args)
    check_protection(args)
    question = args.question.strip()
    if not question:
        raise InputError("the question is empty")
    top = None if args.top is None else count("top", args.top)
    document, reader = read_text(args.file), _reader(args)
    chunk = chunk_of(reader) if args.chunk is None else count("chunk", args.chunk)
    hidden = protected(args, document, question)
    release, restore = _to_send(args, document, hidden)
    question = hidden.question if hidden else question
    if args.dry_run:
        _use_utf8()
        if hidden:
            print(found_table(hidden))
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
        options = {"chunk": args.chunk, "top": top, "journal": state_folder(), "progress": advance}
        answer = text.read(release, question, reader, **options)  # type: ignore[arg-type]
    if not answer:
        log.warning("the reader found no answer")
    if (restored := restore(answer)) != answer:
        log.info("Before restoration: %s", printable(" ".join(answer.split())))
    _print(printable(re.sub(r"\r\n?|[\v\f]", "\n", restored)))


def _to_send(
    args: argparse.Namespace, document: str, hidden: text.Protected | None
) -> tuple[text.Release, Callable[[str], str]]:
    """What the reader gets, and the way back from its answer."""
    if hidden and args.epsilon == math.inf:
        vocabulary = charge_plain_text(args, document)
        return text.Release(
            vocabulary.encode(hidden.text), vocabulary, "none", None
        ), hidden.restore
    tokens, release = noisy_text(args, document, remember=True)
    if hidden:
        covered = hidden.cover(release)
        return covered, lambda answer: hidden.restore(answer, covered)
    return release, lambda answer: text.restore(answer, release, tokens)


def _reader(args: argparse.Namespace) -> text.Reader:
    for flag in args.for_server if args.server is None else ():
        log.warning("%s has no effect without --server", flag)
    if args.reader != "model":
        if (
            args.server
            or (args.dry_run and not args.protect)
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
    alone, context, spans, once, repeated = ("none" if math.isnan(x) else f"{x:.0%}" for x in found)
    log.info(
        "%s attacker recovers %s of the tokens one by one, and %s with a language model. Of the "
        "%s it recovers %s: %s of the values that occur once, and %s of the repeated ones.",
        "Without the stand-ins, an" if replaced else "An",
        *(alone, context, "replaced spans" if replaced else "names and long numbers"),
        *(spans, once, repeated),
    )


def _use_utf8() -> None:
    if hasattr(sys.stdout, "reconfigure") and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")


def _print(content: str, end: str = "\n") -> None:
    _use_utf8()
    print(content, end="\n" if sys.stdout.isatty() else end)


def check_protection(args: argparse.Namespace) -> None:
    files = _files(args)
    if files and not read_rules(files).hide and "auto" not in args.protect:
        raise InputError(f"{files[0]} only names what to keep; add --protect auto")
    if args.tagger and "auto" not in args.protect:
        raise InputError("--tagger is the model of --protect auto")
    if args.protect and args.release and not args.release.exists():
        raise InputError(
            "a saved release has no stand-ins, so it would show the values; leave out --release"
        )


def protected(args: argparse.Namespace, document: str, question: str = "") -> text.Protected | None:
    """The same text gets the same stand-ins each time, and their table is never stored."""
    if not args.protect:
        return None
    key = jax.random.wrap_key_data(jax.numpy.asarray(private_words(document)), impl="threefry2x32")
    tagger = (args.tagger or TAGGER) if "auto" in args.protect else None
    with progress_bar(
        "finding names", len(document + question), "characters", lazy=True
    ) as advance:
        hidden = text.protect(
            key, document, question, terms=_files(args), tagger=tagger, progress=advance
        )
    kinds = collections.Counter(span.kind for span in hidden.spans).most_common()
    log.info(
        "Stand-ins replace %d spans%s. Each value is hidden, but for its kind and where it recurs. "
        "What was not found is not replaced%s.",
        len(hidden.spans),
        f" ({', '.join(f'{number} {kind}' for kind, number in kinds)})" * bool(kinds),
        "" if args.dry_run else "; --dry-run lists what was",
    )
    return hidden


def found_table(hidden: text.Protected) -> str:
    """It is as private as the text."""
    kinds = dict(zip(hidden.stand_ins, (span.kind for span in hidden.spans), strict=True))
    times = collections.Counter(hidden.stand_ins)
    rows = [("kind", "times", "stand-in", "value")]
    for made, value in hidden.table.items():
        shown = printable(" ".join(value.split()))
        rows.append((kinds.get(made, "in the question"), str(times[made] or 1), made, shown))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    hint = "To add a value, put it on a line of a file for --protect. To keep one, put ! before it."
    return "\n".join(["===== found, and never sent =====", *lines, hint])


def _files(args: argparse.Namespace) -> list[Path]:
    return [Path(each).expanduser() for each in args.protect if each != "auto"]
