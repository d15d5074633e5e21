"""`dpjax predict`: answers for a file's rows, from a release."""

import logging
import sys
from argparse import Namespace
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from dpjax import attention, generation, lm, noisyhead
from dpjax.attention.files import Layout, cells
from dpjax.errors import InputError, fraction
from dpjax.generation.notes import MIN_SCORE
from dpjax.io.atomic import check_writable, refuse_existing, write_new
from dpjax.io.tables.columns import id_columns
from dpjax.io.tables.matrix import Wanted, aligned, read_matrix
from dpjax.io.tables.read import open_source, read_table
from dpjax.io.tables.table import Options, Table, listed
from dpjax.privacy.release import read_header
from dpjax.sweep.tables import to_csv

log = logging.getLogger("dpjax")

Columns = dict[str, np.ndarray | list[str]]  # of the output, by name


def predict(args: Namespace) -> None:
    """Write CSV, with a line for each row of the file: its number, its id and its answer."""
    if args.out:
        refuse_existing(args.out)
        check_writable(args.out)
    header = read_header(args.release)
    if header["family"] not in _FAMILIES:
        raise InputError(
            f"{args.release} is a release of {header['family']}, which answers no new rows"
        )
    if "own" in header["public"]:
        raise InputError(f"{args.release} holds your own type; load it in Python, with into=")
    if args.file is None:
        if header["family"] != "generation":
            raise InputError(f"give the FILE whose rows {args.release} is to answer")
        _refuse_flags(args, "a FILE of questions", "text", "model", "min_score", "id_column")
        notes = generation.load(args.release)
        _write(args, f"{notes.as_text()}\n".encode(), len(notes.texts))
        return
    ids, answers = _FAMILIES[header["family"]](args)
    frame = pd.DataFrame(answers)
    frame.insert(0, "row", np.arange(1, len(frame) + 1))
    for place, (name, column) in enumerate(ids.items(), 1):
        frame.insert(
            place, f"{name or 'id'}_in_file" if not name or name in frame else name, column
        )
    _write(args, to_csv(frame), len(frame))


def _write(args: Namespace, content: bytes, rows: int) -> None:
    if args.out:
        write_new(args.out, content)
        log.info("Saved %s, with %s rows.", args.out, f"{rows:,}")
    else:
        sys.stdout.write(content.decode())


def _noisyhead(args: Namespace) -> tuple[Columns, Columns]:
    """Return each row's id and task, and its prediction."""
    head = noisyhead.load(args.release)
    _refuse_flags(args, "a release of texts", "text", "model")
    _refuse_flags(args, "a release of labels", "min_score")
    if (columns := head.columns) is None:
        raise InputError(f"{args.release} was not fitted on a table; use noisyhead.predict")
    table = read_table(args.file, Options([columns.task, columns.target], **_reading(args)))
    predictions = noisyhead.predict_table(
        head, table, decimal=args.decimal, ids=args.ids, check_totals=args.check_totals != "false"
    )
    ids = _ids(args, table, [columns.task, columns.target, *columns.features])
    task = table.names[table.find(columns.task)]
    return ids | {task: cells(table, task)}, {"prediction": predictions}


def _attention(args: Namespace) -> tuple[Columns, Columns]:
    """Return each row's id, and its label and score or else its values."""
    release = attention.load(args.release)
    labels, source = getattr(release, "labels", None), getattr(release, "text", None)
    _refuse_flags(args, "a release of noisyhead", "ids", "check_totals")
    if not labels:
        _refuse_flags(args, "a release of labels", "min_score")
    elif len(labels) < 2:
        raise InputError(f"{args.release} cannot tell labels apart: too few were common enough")
    least = -np.inf if args.min_score is None else fraction("--min-score", args.min_score)
    shown: Columns = {}
    if source:
        column, model = args.text or source[0], args.model or source[1]
        if not model:
            raise InputError(f"{args.release} was made with a local encoder; give it as --model")
        table = Layout(text=column, **_reading(args)).table(args.file)
        texts = shown["text"] = cells(table, column)
        ids = _ids(args, table, [column])
        has_prompt = len(source) > 2  # if not, its keys were embedded plainly
        Q = lm.embed(texts, model, prompt=source[2] if has_prompt else "", truncate=has_prompt)
        known = np.array([text != "" for text in texts])
    else:
        _refuse_flags(args, "a release of texts", "text", "model")
        ids, Q = _queries(args, release.columns)
        known = np.ones(len(Q), bool)
    if Q.ndim != 2 or Q.shape[1] != release.spec.D:
        raise InputError(
            f"the release takes rows of {release.spec.D} numbers, and {args.file} gives {Q.shape}"
        )
    answers = np.where(known[:, None], attention.attend(release, Q), np.nan).astype(np.float32)
    if labels:
        return ids, shown | _best_labels(labels, answers, least)
    return ids, shown | {f"v{j}": x.astype(str).astype(float) for j, x in enumerate(answers.T)}


def _notes(args: Namespace) -> tuple[Columns, Columns]:
    """Return each row's id, and its note's fields and score."""
    notes = generation.load(args.release)
    _refuse_flags(args, "a release of noisyhead", "ids", "check_totals")
    if not (args.model or notes.encoder):
        raise InputError(f"{args.release} was made with a local encoder; give it as --model")
    column = args.text or notes.column or "text"
    table = Layout(text=column, **_reading(args)).table(args.file)
    texts = cells(table, column)
    least = MIN_SCORE if args.min_score is None else fraction("--min-score", args.min_score)
    places, scores = notes.find(texts, encoder=args.model, min_score=least)
    shown: Columns = {"text": texts}
    for i, field in enumerate(notes.fields):
        name = f"{field} ..." if field in ("row", "text", "score", "remark") else field
        shown[name] = [notes.texts[place][i] if place >= 0 else "" for place in places]
    if len(notes.texts) and 2 * (places < 0).sum() > len(places):
        log.warning("Most rows score under %g, and get no note; --min-score lowers that.", least)
    remarks = ["no note fits" if place < 0 else "" for place in places]
    shown |= {"score": scores.astype(float).round(4), "remark": remarks}
    return _ids(args, table, [column]), shown


def _best_labels(labels: Collection[str], answers: np.ndarray, least: float) -> Columns:
    """Return each row's label and score. A row whose score is under `least` gets no label."""
    scores = answers.max(1).astype(float).round(4)
    best = np.array(labels, object)[answers.argmax(1)]
    if (unfit := np.flatnonzero(scores < least)).size:
        log.warning("No label fits these rows: %s", listed([str(row + 1) for row in unfit]))
    return {"prediction": np.where(scores >= least, best, ""), "score": scores}


def _queries(args: Namespace, columns: tuple[str, ...] | None) -> tuple[Columns, np.ndarray]:
    """Return the ids of a file's rows, and their numbers in the order of the keys' `columns`."""
    options = Options(**_reading(args))
    wanted = Wanted("Q", ("query", "queries"), key="a file of the queries alone", like=columns)
    found = open_source(args.file, options)
    matrix, _ = read_matrix(found if isinstance(found, Table) else args.file, wanted, options)
    if isinstance(found, Table):
        ids = _ids(args, found, matrix.columns or found.names)
    else:
        _refuse_flags(args, "a file that holds a table", "id_column")
        ids = {}
    return ids, aligned(matrix, columns, "the keys'")


def _ids(args: Namespace, table: Table, used: Collection[str]) -> Columns:
    """Return the columns that say which row is which, as the file spells them."""
    if args.id_column:
        names = [table.names[table.find(args.id_column)]]
    else:
        names = id_columns(table, {table.names[table.find(name)] for name in used})
    return {name: cells(table, name) for name in names}


def _reading(args: Namespace) -> dict[str, Any]:
    """Return the flags that say how to read the file, as `ReadingKeys`."""
    given = {name: getattr(args, name) for name in ("sheet", "encoding", "decimal", "footer")}
    return given | {"multiline": args.multiline and args.multiline == "true"}


def _refuse_flags(args: Namespace, purpose: str, *names: str) -> None:
    """Refuse any of the flags `names` that was given, since they serve another purpose."""
    for name in names:
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} is only for {purpose}")


_FAMILIES = {"noisyhead": _noisyhead, "attention": _attention, "generation": _notes}
