"""`--protect` on the command line: finding the spans, and saying what was found."""

import argparse
import collections
import logging
from pathlib import Path

import jax

from dpjax import text
from dpjax.errors import InputError
from dpjax.privacy.ledger import private_words
from dpjax.sweep.progress import progress_bar
from dpjax.text.redaction.names import TAGGER
from dpjax.text.redaction.rules import read_rules
from dpjax.text.vocabulary import printable

log = logging.getLogger("dpjax")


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
