"""`dpjax store`: add to, delete from, ask and inspect a store of texts, labels or vectors."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpjax import attention, generation, lm, memory, settings
from dpjax.cli.budget import keep_budget
from dpjax.errors import InputError
from dpjax.generation.files import FileKeys, column, ids_in, text_table
from dpjax.io.tables.ids import as_held
from dpjax.io.tables.matrix import Matrix, Wanted, matrices_in, read_matrix
from dpjax.io.tables.table import READING_KEYS, Options, ReadingKeys, label
from dpjax.lm.isolation import check_encoder
from dpjax.privacy.ledger import Origin, enrol, origin_of
from dpjax.privacy.store import Store, charge_store_to
from dpjax.privacy.store_records import Records
from dpjax.sweep.tables import to_csv

log = logging.getLogger("dpjax")

WITHHELD = "too few records agree"
_KINDS = {"generation": "texts", "attention": "labels", "memory": "vectors"}
_STORES: dict[str, Callable[..., Any]] = {
    "texts": generation.Store,
    "labels": attention.Store,
    "vectors": memory.Store,
}
_TERMS = ("epsilon", "delta", "adjacency", "queries")
_OWN_TERMS = {
    "texts": ("votes", "model", "encoder"),
    "labels": ("threshold",),
    "vectors": ("r", "T"),
}
_ONLY_FOR = {  # the keys that not every kind of store takes
    **dict.fromkeys(["votes", "model", "opening", "memory"], ("texts",)),
    **dict.fromkeys(["label", "labels", "threshold"], ("labels",)),
    **dict.fromkeys(["r", "T"], ("vectors",)),
    **dict.fromkeys(["text", "question", "encoder"], ("texts", "labels")),
    "columns": ("labels", "vectors"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Add(ReadingKeys):
    data: Path
    id: str
    ids: str | None = None
    text: str | None = None
    label: str | None = None
    labels: str | None = None
    columns: str | None = None
    epsilon: float | None = None
    delta: float | None = None
    adjacency: str | None = None
    queries: int | None = None
    votes: int | None = None
    model: str | None = None
    encoder: str | None = None
    threshold: float | None = None
    r: float | None = None
    T: int | None = None
    dataset: str | None = None
    budget: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Ask(ReadingKeys):
    question: str | None = None
    data: Path | None = None
    text: str = "text"
    columns: str | None = None
    opening: str | None = None
    memory: float = 6.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Delete:
    id: str


def store_command(action: str, path: Path, arguments: Sequence[str]) -> None:
    """Do one of add, ask, delete and show, with `key=value` arguments."""
    given = settings.split_arguments(arguments)
    if action == "add":
        keep_budget(given)
    kind = _kind(path, given, may_be_new=action == "add")
    for key in given:
        if kind not in _ONLY_FOR.get(key, [kind]):
            raise InputError(f"{path} is a store of {kind}, which takes no {key}=")
    if action == "add":
        _add(path, kind, settings.build(_Add, given))
    elif action == "ask":
        _ask(path, kind, settings.build(_Ask, given))
    elif action == "delete":
        _delete(path, kind, settings.names("id", settings.build(_Delete, given).id) or [])
    elif given:
        raise InputError(f"show takes no settings, got {', '.join(given)}")
    else:
        with _STORES[kind](path) as store:
            print(_describe(path, store))


def _kind(path: Path, given: Mapping[str, str], may_be_new: bool) -> str:
    """Return what a store holds, from its file or else from the keys that make it."""
    if path.expanduser().exists():
        return _KINDS[Records(path, None).terms["family"]]
    if not may_be_new:
        raise InputError(f"there is no store {path}; make it with dpjax store add")
    for key, kind in (("label", "labels"), ("r", "vectors"), ("text", "texts")):
        if key in given:
            return kind
    raise InputError("a new store needs text=COLUMN for texts, label=COLUMN, or r= for vectors")


def _add(path: Path, kind: str, config: _Add) -> None:
    """Put a table's rows into the store, which is made if it is absent."""
    terms = {key: getattr(config, key) for key in (*_TERMS, *_OWN_TERMS[kind])}
    table = origin_of(config.data, config.dataset)
    encoder: str | None = None
    parts: list[Any]
    if kind == "texts":
        text = config.text or "text"
        reading: dict[str, Any] = {"person": config.id, "ids": config.ids, **config.reading()}
        records = FileKeys(data=config.data, text=text, **reading).records()
        ids, parts = list(records), [list(records.values())]
    else:
        encoder = _encoder(path, config.encoder) if config.text else None
        if config.encoder and not config.text:
            raise InputError("encoder embeds texts; give their column as text=")
        ids, parts = _rows_to_add(kind, config, encoder)
        terms["D"] = parts[0].shape[1]
        if kind == "labels":
            terms["labels"] = settings.names("labels", config.labels)
            if not (terms["labels"] or path.expanduser().exists()):
                raise InputError("give the public set of labels, as 'labels=[a, b]'")
    with _STORES[kind](path, dataset=_first_payer(path, table), **terms) as store:
        charge_store_to(store, table)
        if encoder:
            Records(path, None).columns("encoder", [encoder])
        held = store.spent().shares
        ids = as_held(ids, held, config.ids)
        store.insert(ids, *parts)
        replaced = sum(name in held for name in ids)
        remark = f", {replaced:,} of them in place of earlier ones" if replaced else ""
        print(f"Added {len(ids):,} records{remark}.\n{_describe(path, store)}")


def _rows_to_add(kind: str, config: _Add, encoder: str | None) -> tuple[list[str], list[Any]]:
    """Return the ids of a table's rows, and their keys with any labels."""
    if kind == "labels" and not config.label:
        raise InputError("give label=COLUMN; values that are not labels are added from Python")
    if config.text and config.columns:
        raise InputError("columns chooses numbers, in place of text=; give one")
    table = text_table(config.data, [*filter(None, [config.id, config.text, config.label])], config)
    if config.text and encoder:
        check_encoder(encoder)
        keys = lm.embed(column(table, config.text), encoder)
    else:
        wanted = Wanted("K", ("key", "keys"), settings.names("columns", config.columns))
        keys = _named(*matrices_in(table, [wanted], Options(guess=False, **config.reading())))
    return ids_in(table, config.id, config.ids), [
        keys,
        *([column(table, config.label)] if config.label else []),
    ]


def _first_payer(path: Path, table: Origin) -> str | None:
    """Return the data set that pays for a new store. The table's others must have room too."""
    if path.expanduser().exists():
        return None
    first, *others = enrol(table)
    for name in others:
        enrol(origin_of(path, name))
    return first


def _encoder(path: Path, given: str | None) -> str:
    """Return the model that embeds the texts of a store of labels, which never changes."""
    if given and Path(given).expanduser().is_dir():
        given = str(Path(given).expanduser().resolve())
    known = Records(path, None).columns("encoder") if path.expanduser().exists() else None
    if known and given not in (None, known[0]):
        raise InputError(f"{path} was made with encoder={known[0]}, which cannot change")
    return known[0] if known else given or lm.DEFAULT_ENCODER


def _ask(path: Path, kind: str, config: _Ask) -> None:
    """Print one question's answer, or CSV with a line for each row of a file."""
    if (config.question is None) == (config.data is None):
        raise InputError("give one question=TEXT, or a file of them as data=FILE")
    if config.question is not None and any(getattr(config, key) for key in READING_KEYS[:-1]):
        raise InputError("the keys that say how to read a file need data=FILE")
    with _STORES[kind](path, **({"memory": config.memory} if kind == "texts" else {})) as store:
        withheld = 0
        for row, answer in enumerate(_answers(path, store, config), 1):
            withheld += answer is None
            if config.data is None:
                print(WITHHELD if answer is None else answer)
                continue
            text = " ".join(map(str, answer)) if isinstance(answer, np.ndarray) else answer
            line = {"row": row, "answer": text or "", "remark": "" if text else WITHHELD}
            header, content = to_csv(pd.DataFrame([line])).decode().split("\n", 1)
            # An answer is paid for, so each is printed at once, and a kill loses none.
            sys.stdout.write(f"{header}\n{content}" if row == 1 else content)
            sys.stdout.flush()
        log.info("Withheld: %s. %s", f"{withheld:,}", _left(store))


def _answers(path: Path, store: Any, config: _Ask) -> Iterator[Any]:
    """Yield each question's answer, or None."""
    is_of_texts = isinstance(store, generation.Store)
    encoder = None if is_of_texts else Records(path, None).columns("encoder")
    if not (is_of_texts or encoder):
        if config.data is None:
            raise InputError(f"{path} is asked with rows of numbers; give them as data=FILE")
        wanted = Wanted("Q", ("query", "queries"), settings.names("columns", config.columns))
        yield from store.ask(
            _named(read_matrix(config.data, wanted, Options(**config.reading()))[0])
        )
        return
    if config.data is None:
        questions = [config.question or ""]
    else:
        questions = column(text_table(config.data, [config.text], config), config.text)
    if "" in questions:
        raise InputError(f"question {questions.index('') + 1} is blank; nothing was asked")
    if encoder:
        yield from store.ask(lm.embed(questions, encoder[0]))
        return
    for row, question in enumerate(questions, 1):
        try:
            store.opening_for(question, config.opening)
        except InputError as error:
            cause = f"with no opening=, question {row} is the opening, and " * (not config.opening)
            raise InputError(f"{cause}{error}; nothing was asked") from None
    yield from (store.ask(question, config.opening) for question in questions)


def _delete(path: Path, kind: str, ids: list[str]) -> None:
    """Remove records by their ids, as they were given to Python or as a table spelt them."""
    with _STORES[kind](path) as store:
        held = store.spent().shares
        store.delete([name if name in held else label(name) for name in ids])
        print(f"Deleted {len(ids):,} records.\n{_describe(path, store)}")


def _named(matrix: Matrix) -> Any:
    """Return a matrix with its columns' names, by which a store lines up later files."""
    return pd.DataFrame(matrix.values, columns=matrix.columns) if matrix.columns else matrix.values


def _describe(path: Path, store: Store) -> str:
    """Return a store's guarantee and what is left of it, for its owner."""
    lines = [f"{path}: {store.guarantee or 'no guarantee'}, for all of its answers.", _left(store)]
    if isinstance(store, generation.Store):
        lines.append(
            f"A new answer needs about {store.records_needed:.0f} near records that agree."
        )
    return "\n".join(lines)


def _left(store: Store) -> str:
    spending = store.spent()
    left = 1 - np.mean([*spending.shares.values()] or [1])
    return f"{spending} In all, {left:.0%} is left. Keep these figures to yourself."
