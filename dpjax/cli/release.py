"""`dpjax release`: one draw with a secret key, saved with its guarantee."""

import dataclasses
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpjax import attention, lm, memory, noisyhead, settings
from dpjax.attention.api import default_method
from dpjax.attention.files import FileKeys, Layout, note_clipping
from dpjax.attention.labels import PRIVATE, public_label_set, unused_labels
from dpjax.attention.sketch import Sketch
from dpjax.cli.budget import keep_budget, summary
from dpjax.cli.notes import release_notes
from dpjax.cli.point import read_point
from dpjax.errors import InputError, unknown
from dpjax.io.atomic import check_writable, refuse_existing
from dpjax.io.documents import read_text
from dpjax.io.tables.table import listed
from dpjax.lm.embedding import prompt_to_record
from dpjax.memory import files as memory_file
from dpjax.memory.problem import radius
from dpjax.noisyhead.tables import fit_tasks
from dpjax.noisyhead.tasks import TableKeys, read_tasks
from dpjax.privacy import Family, Mechanism, Method, fresh_key, save
from dpjax.privacy.accounting import check_budget
from dpjax.privacy.ledger import Cost, Origin, charged, check_room, open_ledger, origin_of
from dpjax.privacy.sampling import ADD_REMOVE
from dpjax.sweep import devices
from dpjax.sweep.experiment import own_options

log = logging.getLogger("dpjax")


_LABELS = "'labels=[a, b]', labels=FILE with one on each line, or labels=private"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Shared:
    """The keys of every family's release."""

    epsilon: float
    delta: float
    out: Path
    dataset: str | None = None
    budget: float | None = None
    options: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NoisyHead(_Shared, TableKeys):
    method: str = "mixed"
    L: int | None = None
    N: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Attention(_Shared, FileKeys):
    method: str = "sketch"
    scale: float | None = None
    group: int = 1
    heads: int | None = None
    text: str | None = None
    label: str | None = None
    labels: str | None = None
    model: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Memory(_Shared, memory_file.FileKeys):
    method: str = "ratio"
    beta: float | None = None
    r: float | None = None
    T: int = 3
    public_queries: bool = False


_Config = _NoisyHead | _Attention | _Memory


def release(family: str, arguments: Sequence[str]) -> str:
    """Save the release that `key=value` arguments ask for, and say what it promises."""
    given: Mapping[str, str] = settings.split_arguments(arguments)
    keep_budget(given)
    devices.cache_compiled_code()
    if family == "notes":
        return release_notes(given)
    if family not in _FAMILIES:
        raise unknown("family", family, [*_FAMILIES, "notes"])
    methods, kind, make = _FAMILIES[family]
    given = _with_table_defaults(given) if kind is _Attention else given
    config = _read(methods, kind, given)
    origin, size = origin_of(config.data, config.dataset), None

    def method(problem: Any, **_: object) -> Mechanism:  # its options are in the config
        nonlocal config, size
        if isinstance(config, _Attention) and "method" not in given:
            config = _with_default_method(config, problem)
        size = problem.N
        return _private(methods, config, problem, origin)

    made, said = make(config, method)
    with open_ledger() as ledger:
        with charged(ledger, origin, Cost(family, config.method, made.guarantee, size), config.out):
            save(config.out, made)
        name = ledger.charges[-1].dataset
    log.info("The release is charged to %s.", name)
    said += f"\n{summary(ledger, name)}"
    if config.method not in methods.methods:
        said += f"\nThe guarantee is what {config.method} states; dpjax audit {family} tests it."
    return said


def _private(family: Family, config: _Config, problem: Any, origin: Origin) -> Mechanism:
    """Build the method, unless it promises less than was asked or the budget has no room for it."""
    built = family.build(config.method, problem, **own_options(config))
    if (promise := built.guarantee) is None:
        raise InputError(f"method {config.method} has no guarantee, so it cannot be released")
    if promise.epsilon > config.epsilon or promise.delta > config.delta:
        raise InputError(f"method {config.method} gives only {promise}; nothing was saved")
    with open_ledger() as ledger:
        check_room(ledger, origin, Cost(family.name, config.method, promise, problem.N))
    return built


def _memory(config: _Memory, method: Method) -> tuple[Any, str]:
    """Return the answers to the queries, and what to tell their owner."""
    r = radius(config.beta, config.r)
    bank, queries = config.read(guess=False)
    if queries is None:
        raise InputError(
            f"{config.data} holds no queries; give queries=FILE. They are published as they are, "
            "so they must not come from the bank"
        )
    facts = {key: getattr(config, key) for key in ("epsilon", "delta", "T", "public_queries")}
    made = memory.retrieve(fresh_key(), bank, queries, method=method, r=r, **facts)
    memory_file.note_radius(bank, queries, r)
    return made, (
        f"Saved {config.out}: {made.guarantee}, for all {len(queries)} queries together.\n"
        f"It holds the answers to them at r={r:g}. "
        f"The queries, r and the bank's shape, {bank.shape}, are treated as public."
    )


def _noisyhead(config: _NoisyHead, method: Method) -> tuple[Any, str]:
    """Return the model that is fitted on the table, and what to tell its owner."""
    facts = {key: getattr(config, key) for key in ("epsilon", "delta", "L", "N")}
    tasks = read_tasks(config.data, **config.table_arguments(), guess=False)
    head = fit_tasks(fresh_key(), tasks, method=method, **facts)
    assert head.columns is not None
    size = "N" if config.N else "the number of tasks"
    return head, (
        f"Saved {config.out}: {head.guarantee}.\n"
        f"It predicts {head.columns.target} from {', '.join(head.columns.features)}. "
        f"These names, the bounds and {size} are treated as public."
    )


def _read(family: Family, kind: type, given: Mapping[str, str]) -> Any:
    """Return the config, after the checks that every family's release shares."""
    if "seed" in given:
        raise InputError("a release takes no seed: whoever knew it could remove the noise")
    config = read_point(family, kind, given, "a release is one draw")
    if check_budget(config.epsilon, config.delta)[0] == math.inf:
        raise InputError("epsilon=inf means no noise and no guarantee, so it cannot be released")
    refuse_existing(config.out)
    check_writable(config.out)
    return config


def _with_table_defaults(given: Mapping[str, str]) -> Mapping[str, str]:
    """Add the defaults for a table of texts or labels, whose keys are unit vectors."""
    if not given.keys() & {"text", "label"}:
        return given
    if "label" in given and "values" in given:
        raise InputError("labels need no bound; leave out values=")
    return {"keys": "1", "method": "slots", **given}


def _with_default_method(config: _Attention, problem: attention.Problem) -> _Attention:
    """Fill in the default method, for a request that names none."""
    method, implied = default_method(problem)
    options = implied | own_options(config)
    return dataclasses.replace(config, method=method, options=json.dumps(options))


def _attention(config: _Attention, method: Method) -> tuple[Any, str]:
    """Return the release of the keys and values, and what to tell their owner."""
    labels, bounds = _labels(config), config.bounds()
    if config.model and not config.text:
        raise InputError("model embeds texts; give their column as text=")
    if config.text or config.label:
        model = config.model or lm.DEFAULT_ENCODER
        named: dict[str, Any] = config.chosen("KV") | config.reading()
        layout = Layout(text=config.text, label=config.label, model=model, guess=False, **named)
        (K, names), V = layout.read(config.data)
    else:
        (K, names), (V, _) = config.read("KV", guess=False)
    if labels is None:
        note_clipping("values", np.asarray(V), bounds["values"])
    else:
        del bounds["values"]
    if isinstance(labels, tuple) and (absent := unused_labels(list(V), labels)):
        if len(absent) == len(labels):
            raise InputError(f"no row's {config.label} is one of the labels {listed(labels)}")
        log.warning("no row has the labels %s", listed(absent))
    facts = ("epsilon", "delta", "heads", "scale", "group")
    given: dict[str, Any] = bounds | {key: getattr(config, key) for key in facts}
    given["adjacency"] = own_options(config).get("adjacency")  # private labels must share it
    made = attention.release(fresh_key(), K, V, method=method, labels=labels, **given)
    made = dataclasses.replace(made, columns=names)
    if config.text and isinstance(made, (attention.Slots, Sketch)):
        made = dataclasses.replace(
            made, text=(config.text, _public_name(model), *prompt_to_record(model))
        )
    if not isinstance(made, attention.Slots):
        note_clipping("keys", K, bounds["keys"])
        return made, (
            f"Saved {config.out}: {made.guarantee}.\n"
            f"It answers queries in {bounds['queries']} at scale "
            f"{config.scale or 1 / K.shape[-1]:g}. "
            "The bounds and the arrays' shapes are treated as public."
        )
    if config.queries:
        log.warning("slots answer any query, so the bound queries= changes nothing")
    public, chosen = ["the columns' names"], ""
    if labels == PRIVATE:
        chosen = ", for the labels that were common enough to release"
    else:
        public.append("the labels" if labels else "the bounds")
    if not made.guarantee or made.guarantee.adjacency != ADD_REMOVE:
        public.append("the number of rows")
    return made, (
        f"Saved {config.out}: {made.guarantee}.\n"
        f"It holds {made.K.shape[-3 if made.K.ndim > 2 else 0]:,} slots{chosen}; "
        f"ask it with dpjax predict. Treated as public: {', '.join(public)}."
    )


def _labels(config: _Attention) -> Any:
    """Return the public set of labels, or "private", or None if the values are numbers.

    The set is never read from the data for free, since a rare label would show who is there.
    """
    if (config.label is None) != (config.labels is None):
        raise InputError(f"give both label=COLUMN and the set of labels: {_LABELS}")
    if config.labels is None or config.labels == PRIVATE:
        return config.labels
    if config.labels.startswith("["):
        return public_label_set(settings.names("labels", config.labels))
    if not (path := Path(config.labels).expanduser()).is_file():
        raise InputError(f"there is no file {path}; give {_LABELS}")
    if path.samefile(config.data):
        raise InputError("the labels in the data are private; to release them, give labels=private")
    return public_label_set([line for line in read_text(path).splitlines() if line.strip()])


def _public_name(model: str) -> str:
    """Return a hub model's name, or nothing for a folder, whose path is the owner's business."""
    return "" if Path(model).expanduser().is_dir() else model


_FAMILIES: dict[str, tuple[Family, type, Callable[[Any, Method], tuple[Any, str]]]] = {
    "noisyhead": (noisyhead.FAMILY, _NoisyHead, _noisyhead),
    "attention": (attention.FAMILY, _Attention, _attention),
    "memory": (memory.FAMILY, _Memory, _memory),
}
