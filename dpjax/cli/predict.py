"""`dpjax predict`: answers for a file's rows, from a release."""

import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpjax import attention, lm, noisyhead
from dpjax.attention.files import Layout, cells
from dpjax.errors import InputError
from dpjax.io.atomic import check_writable, refuse_existing, write_new
from dpjax.io.tables.matrix import Wanted, aligned, read_matrix
from dpjax.io.tables.table import Options
from dpjax.privacy.release import read_header
from dpjax.sweep.tables import to_csv

log = logging.getLogger("dpjax")


def predict(args: Any) -> None:
    """Write CSV, with a line for each row of the file, in its order."""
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
    frame = pd.DataFrame(_FAMILIES[header["family"]](args))
    frame.insert(0, "row", np.arange(1, len(frame) + 1))
    if args.out:
        write_new(args.out, to_csv(frame))
        log.info("Saved %s, with %s rows.", args.out, f"{len(frame):,}")
    else:
        sys.stdout.write(to_csv(frame).decode())


def _noisyhead(args: Any) -> dict[str, Any]:
    head = noisyhead.load(args.release)
    _refuse_text_flags(args)
    if head.columns is None:
        raise InputError(f"{args.release} was not fitted on a table; use noisyhead.predict")
    reading = _reading(args) | {"ids": args.ids, "check_totals": args.check_totals != "false"}
    return {"prediction": noisyhead.predict_table(head, args.file, **reading)}


def _attention(args: Any) -> dict[str, Any]:
    release, shown = attention.load(args.release), {}
    if args.ids or args.check_totals:
        raise InputError("--ids and --check-totals are for a release of noisyhead")
    if len(getattr(release, "labels", None) or "ab") < 2:
        raise InputError(f"{args.release} cannot tell labels apart: too few were common enough")
    if source := getattr(release, "text", None):
        if not (args.model or source[1]):
            raise InputError(f"{args.release} was made with a local encoder; give it as --model")
        column = args.text or source[0]
        texts = shown["text"] = cells(
            Layout(text=column, **_reading(args)).table(args.file), column
        )
        has_prompt = len(source) > 2  # if not, its keys were embedded plainly
        prompt = source[2] if has_prompt else ""
        Q = lm.embed(texts, args.model or source[1], prompt=prompt, truncate=has_prompt)
        known = np.array([x != "" for x in texts])
    else:
        _refuse_text_flags(args)
        Q = _queries(args.file, release.columns, Options(**_reading(args)))
        known = np.ones(len(Q), bool)
    if Q.ndim != 2 or Q.shape[1] != release.spec.D:
        raise InputError(
            f"the release takes rows of {release.spec.D} numbers, and {args.file} gives {Q.shape}"
        )
    answers = np.where(known[:, None], attention.attend(release, Q), np.nan).astype(np.float32)
    if labels := getattr(release, "labels", None):
        best = np.where(known, np.array(labels, object)[answers.argmax(1)], "")
        return shown | {"prediction": best, "score": answers.max(1).astype(float).round(4)}
    return shown | {f"v{j}": np.float64(x.astype(str)) for j, x in enumerate(answers.T)}


def _queries(path: Path, columns: tuple[str, ...] | None, options: Options) -> np.ndarray:
    wanted = Wanted("Q", ("query", "queries"), key="a file of the queries alone", like=columns)
    return aligned(read_matrix(path, wanted, options)[0], columns, "the keys'")


def _reading(args: Any) -> dict[str, Any]:
    multiline = args.multiline and args.multiline == "true"
    return {"decimal": args.decimal, "footer": args.footer, "multiline": multiline}


def _refuse_text_flags(args: Any) -> None:
    if args.text or args.model:
        raise InputError(
            f"--text and --model are for a release of texts, and {args.release} is not"
        )


_FAMILIES = {"noisyhead": _noisyhead, "attention": _attention}
