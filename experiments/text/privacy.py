"""What an attacker recovers, with the embedding table, a frequency prior and perhaps a model.

The prior is counted on the first half of the prose. The text attacked is from the second.
"""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import sweep, text
from dpjax.errors import InputError
from dpjax.experiments.text import common
from dpjax.io.documents import read_text
from dpjax.privacy.secure_keys import numpy_generator
from dpjax.text import mechanisms
from dpjax.text.attack import likeliest, marked, scored, with_context
from dpjax.text.calibration import public_prose
from dpjax.text.redaction.protected import token_ranges
from dpjax.text.vocabulary import spell

_CONTEXT = ("recovered_context", "recovered_spans", "recovered_once", "recovered_repeated")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Noise):
    L: int = 1024
    data: Path | None = None
    attacker: str | None = None  # a masked language model, for an attack with context too


def halves(config: Any) -> list[np.ndarray]:
    prose = read_text(config.data) if config.data else public_prose()
    return np.array_split(text.load_vocabulary(config.embeddings).encode(prose), 2)


def prepare(config: Config) -> sweep.Setup:
    if (most := len(halves(config)[1])) < config.L:
        raise InputError(f"half of the prose has {most} tokens, so L cannot be {config.L}")
    return config.setup()


def data(key: jax.Array, config: Any) -> tuple[np.ndarray, np.ndarray]:
    public, private = halves(config)
    start = numpy_generator(key).integers(len(private) - config.L + 1)
    return public, private[start : start + config.L]


def trial(key: jax.Array, drawn: Any, config: Config) -> dict[str, float]:
    key, own_key = jax.random.split(key)
    (public, clean), table = drawn, config.vocabulary().table
    noisy, counts = (
        config.sanitize(key, clean).tokens,
        np.bincount(public, minlength=len(table.rows)),
    )
    guesses = better = noisy
    vocabulary, context = config.vocabulary(), {}
    if config.epsilon < math.inf:
        guesses = likeliest(law := law_of(own_key, config, public), counts, noisy)
        if config.attacker:
            better = with_context(law, counts, noisy, vocabulary, config.attacker)
    if config.attacker:
        passage = spell(vocabulary, clean).text
        ranges = token_ranges(vocabulary, clean, passage, marked(passage))
        shares = zip(
            _CONTEXT, scored(clean, guesses == clean, better == clean, ranges)[1:], strict=True
        )
        context = {name: share for name, share in shares if not math.isnan(share)}
    unseen = counts[clean] == 0
    return context | {
        "kept": float(np.mean(noisy == clean)),
        "recovered": float(np.mean(guesses == clean)),
        "recovered_unseen": float(np.mean(guesses[unseen] == clean[unseen]))
        if unseen.any()
        else math.nan,
        "prior_alone": float(np.mean(clean == counts.argmax())),
    }


def law_of(key: jax.Array, config: common.Noise, public: np.ndarray) -> Any:
    """P(y | x). Where it has no closed form, `exponential` stands in, at the same share kept."""
    if law := mechanisms.law_of(config.built()):
        return law
    sample = public[:: -(-len(public) // 1024)]
    kept = np.clip(np.mean(config.sanitize(key, sample).tokens == sample), 0.01, 0.999)
    epsilon = text.epsilon_for(kept, config.vocabulary())
    return mechanisms.law_of(text.mechanism(embeddings=config.vocabulary(), epsilon=epsilon))


experiment = sweep.Experiment(
    config=Config,
    family=text.FAMILY,
    method_key="mechanism",
    prepare=prepare,
    data=data,
    data_keys=("L", "embeddings", "data"),
    trial=trial,
    metrics=("kept", "recovered", "recovered_unseen", "prior_alone", *_CONTEXT),
    jit=False,
)
