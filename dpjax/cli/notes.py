"""`dpjax release notes`: notes on a table of texts, saved with their guarantee."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

from dpjax import generation, lm, settings
from dpjax.cli.budget import summary
from dpjax.errors import InputError
from dpjax.generation.files import FileKeys
from dpjax.generation.notes import plan_notes
from dpjax.generation.reader import DEFAULT_READER
from dpjax.io.atomic import check_writable, refuse_existing
from dpjax.privacy import fresh_key, save
from dpjax.privacy.ledger import Cost, charged, check_room, open_ledger, origin_of
from dpjax.privacy.sampling import REPLACE


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Keys(FileKeys):
    fields: str
    epsilon: float
    delta: float
    out: Path
    adjacency: str = REPLACE
    model: str = DEFAULT_READER
    encoder: str = lm.DEFAULT_ENCODER
    record_tokens: int = 512
    answer_tokens: int = 32
    memory: float = 6.0
    dataset: str | None = None
    budget: float | None = None


def release_notes(given: Mapping[str, str]) -> str:
    """Save the notes that these settings ask for, and say what they promise."""
    if "seed" in given:
        raise InputError("a release takes no seed: whoever knew it could remove the noise")
    config: _Keys = settings.build(_Keys, given)
    fields = settings.names("fields", config.fields) or []
    plan = plan_notes(fields, config.epsilon, config.delta, config.adjacency)
    if config.epsilon == math.inf:
        raise InputError("epsilon=inf means no noise and no guarantee, so it cannot be released")
    refuse_existing(config.out)
    check_writable(config.out)
    origin = origin_of(config.data, config.dataset)
    with open_ledger() as ledger:
        check_room(ledger, origin, Cost("generation", "notes", plan.budget.guarantee))
    records = config.records()
    limits = {key: getattr(config, key) for key in ("record_tokens", "answer_tokens", "memory")}
    notes = generation.write_notes(
        fresh_key(),
        list(records.values()),
        fields,
        epsilon=config.epsilon,
        delta=config.delta,
        adjacency=config.adjacency,
        persons=list(records) if config.person else None,
        reader=generation.Reader(config.model, **limits),
        encoder=config.encoder,
    )
    notes = dataclasses.replace(notes, column=config.text)
    with open_ledger() as ledger:
        with charged(ledger, origin, Cost("generation", "notes", notes.guarantee), config.out):
            save(config.out, notes)
        spent = summary(ledger, ledger.charges[-1].dataset)
    return (
        f"Saved {config.out}: {notes.guarantee}.\n"
        f"It holds {len(notes.texts):,} notes; ask it with dpjax predict. "
        f"The fields and the column's name are treated as public.\n{spent}"
    )
