"""`dpjax release attention`: from arrays, or from a table of texts and labels."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dpjax import attention, lm, settings
from dpjax.attention.family import default_method
from dpjax.attention.files import FileKeys, Layout, note_clipping
from dpjax.attention.labels import PRIVATE, public_set, unused
from dpjax.attention.methods.sketch import Sketch
from dpjax.errors import InputError
from dpjax.io.documents import read_text
from dpjax.io.tables.table import listed
from dpjax.lm.embedding import prompt_to_record
from dpjax.privacy import Method, fresh_key
from dpjax.privacy.sampling import ADD_REMOVE
from dpjax.sweep.experiment import own_options

log = logging.getLogger("dpjax")

_LABELS = "'labels=[a, b]', labels=FILE with one on each line, or labels=private"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionKeys(FileKeys):
    method: str = "sketch"
    scale: float | None = None
    group: int = 1
    heads: int | None = None
    text: str | None = None
    label: str | None = None
    labels: str | None = None
    model: str | None = None


def for_examples(given: Mapping[str, str]) -> Mapping[str, str]:
    """The defaults for a table of texts or labels, whose keys are unit vectors."""
    if not given.keys() & {"text", "label"}:
        return given
    if "label" in given and "values" in given:
        raise InputError("labels need no bound; leave out values=")
    return {"keys": "1", "method": "slots", **given}


def with_method(config: Any, problem: attention.Problem) -> Any:
    """Fill in the default method, for a request that names none."""
    method, implied = default_method(problem)
    options = implied | own_options(config)
    return dataclasses.replace(config, method=method, options=json.dumps(options))


def release_attention(config: Any, method: Method) -> tuple[Any, str]:
    """The release, and what it answers and treats as public."""
    labels, bounds = _labels(config), config.bounds()
    if config.model and not config.text:
        raise InputError("model embeds texts; give their column as text=")
    if config.text or config.label:
        model = config.model or lm.DEFAULT_ENCODER
        named = config.chosen("KV") | config.reading()
        layout = Layout(text=config.text, label=config.label, model=model, guess=False, **named)
        (K, names), V = layout.read(config.data)
    else:
        (K, names), (V, _) = config.read("KV", guess=False)
    if labels is None:
        note_clipping("values", np.asarray(V), bounds["values"])
    else:
        del bounds["values"]
    if isinstance(labels, tuple) and (absent := unused(list(V), labels)):
        if len(absent) == len(labels):
            raise InputError(f"no row's {config.label} is one of the labels {listed(labels)}")
        log.warning("no row has the labels %s", listed(absent))
    facts = ("epsilon", "delta", "heads", "scale", "group")
    given = bounds | {key: getattr(config, key) for key in facts}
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
            f"It answers queries in {bounds['queries']} at scale "
            f"{config.scale or 1 / K.shape[-1]:g}. "
            "The bounds and the arrays' shapes are treated as public."
        )
    if config.queries:
        log.warning("slots answer any query, so the bound queries= changes nothing")
    hidden = made.guarantee and made.guarantee.adjacency == ADD_REMOVE
    public = ["The columns' names", "the labels" if labels else "the bounds"]
    public = public[: 2 - (labels == PRIVATE)] + ["the number of rows"] * (not hidden)
    chosen = ", for the labels that were common enough to release" * (labels == PRIVATE)
    return made, (
        f"It holds {made.K.shape[-3 if made.K.ndim > 2 else 0]:,} slots{chosen}; "
        f"ask it with dpjax predict. Treated as public: {', '.join(public).lower()}."
    )


def _labels(config: Any) -> Any:
    """The set is never read from the data for free: a rare label would show who is there."""
    if (config.label is None) != (config.labels is None):
        raise InputError(f"give both label=COLUMN and the set of labels: {_LABELS}")
    if config.labels in (None, PRIVATE):
        return config.labels
    if config.labels.startswith("["):
        return public_set(settings.names("labels", config.labels))
    if not (path := Path(config.labels).expanduser()).is_file():
        raise InputError(f"there is no file {path}; give {_LABELS}")
    if path.samefile(config.data):
        raise InputError("the labels in the data are private; to release them, give labels=private")
    return public_set([line for line in read_text(path).splitlines() if line.strip()])


def _public_name(model: str) -> str:
    """Return a hub model's name, or nothing for a folder, whose path is the owner's business."""
    return "" if Path(model).expanduser().is_dir() else model
