"""What an attacker recovers, with the embedding table, a frequency prior and perhaps a model.

The prior is counted on the first half of the prose. The text attacked is from the second.
"""

import dataclasses
import functools
import math
from pathlib import Path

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
from dpjax.text.sampling import Law
from dpjax.text.vocabulary import spell

_CONTEXT = ("recovered_context", "recovered_spans", "recovered_once", "recovered_repeated")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Noise):
    L: int = 1024
    data: Path | None = None
    attacker: str | None = None  # a masked language model, for an attack with context too


def halves(config: Config) -> list[np.ndarray]:
    """Return the tokens of the prose: the attacker's half, and the half that is attacked."""
    prose = read_text(config.data) if config.data else public_prose()
    return np.array_split(text.load_vocabulary(config.embeddings).encode(prose), 2)


def prepare(config: Config) -> sweep.Setup:
    """Check that the prose is long enough, and set up the point."""
    if (most := len(halves(config)[1])) < config.L:
        raise InputError(f"half of the prose has {most} tokens, so L cannot be {config.L}")
    return config.setup()


def data(key: jax.Array, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Return the attacker's tokens, and a random passage to attack."""
    public, private = halves(config)
    start = numpy_generator(key).integers(len(private) - config.L + 1)
    return public, private[start : start + config.L]


def trial(key: jax.Array, drawn: tuple[np.ndarray, np.ndarray], config: Config) -> dict[str, float]:
    """Perturb the passage, attack it, and return the shares kept and recovered."""
    key, law_key = jax.random.split(key)
    (public, clean), vocabulary = drawn, config.vocabulary()
    counts = np.bincount(public, minlength=len(vocabulary.table.rows))
    noisy = guesses = better = config.sanitize(key, clean).tokens
    if config.epsilon < math.inf:
        law = law_of(law_key, config, public)
        guesses = likeliest(law, counts, noisy)
        if config.attacker:
            better = with_context(law, counts, noisy, vocabulary, config.attacker)
    right, unseen = guesses == clean, counts[clean] == 0
    row = {
        "kept": float(np.mean(noisy == clean)),
        "recovered": float(right.mean()),
        "recovered_unseen": float(right[unseen].mean()) if unseen.any() else math.nan,
        "prior_alone": float(np.mean(clean == counts.argmax())),
    }
    if config.attacker:
        passage = spell(vocabulary, clean).text
        ranges = token_ranges(vocabulary, clean, passage, marked(passage))
        shares = zip(_CONTEXT, scored(clean, right, better == clean, ranges)[1:], strict=True)
        row |= {name: share for name, share in shares if not math.isnan(share)}
    return row


def law_of(key: jax.Array, config: common.Noise, public: np.ndarray) -> Law:
    """Return the mechanism's law, or if it is unknown, `exponential`'s at the same share kept."""
    if law := mechanisms.law_of(config.built()):
        return law
    sample = public[:: -(-len(public) // 1024)]
    kept = np.clip(np.mean(config.sanitize(key, sample).tokens == sample), 0.01, 0.999)
    epsilon = text.epsilon_for(kept, config.vocabulary())
    return functools.partial(mechanisms.weights, config.vocabulary().table, epsilon, math.inf)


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
