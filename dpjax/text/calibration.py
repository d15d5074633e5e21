"""The ε at which a given share of the tokens is kept, measured on public text."""

import functools
import math
import re
from collections.abc import Callable
from typing import SupportsFloat

import jax.numpy as jnp
import numpy as np
import scipy.optimize

from dpjax.errors import InputError, check_type, real
from dpjax.privacy import Method, seeded_key
from dpjax.privacy.arrays import einsum
from dpjax.text import mechanisms
from dpjax.text.family import mechanism
from dpjax.text.vocabulary import Table, Vocabulary, distances

_SAMPLE = 512  # tokens


def epsilon_for(
    share: float,
    vocabulary: Vocabulary,
    *,
    method: str | Method = "exponential",
    cap: float | None = None,
    public_text: str | None = None,
) -> float:
    """Find the ε at which about a given share of the tokens comes out unchanged.

    The share is measured on public text. It describes what is left to read, and is no guarantee.

    Args:
        share: The share to keep, from 0.01 to 0.999.
        vocabulary: From `load_vocabulary`.
        method: As for `mechanism`.
        cap: As for `mechanism`.
        public_text: What to measure on; by default English prose. Never pass the private text: an
            ε fitted to it would show something of it.

    Returns:
        The ε for `sanitize`, to three digits.

    Raises:
        InputError: If no ε keeps that share.
    """
    check_type("vocabulary", vocabulary, Vocabulary, "text.load_vocabulary")
    if not 0.01 <= real("share", share) <= 0.999:
        raise InputError(f"the share to keep must be from 0.01 to 0.999, got {share}")
    build = functools.partial(mechanism, method, embeddings=vocabulary, cap=cap)
    built = build(epsilon=1)
    tokens, table = np.sort(vocabulary.encode(public_text or public_prose())), vocabulary.table
    tokens = tokens[np.asarray(table.drawable)[tokens]]
    if not len(tokens):
        raise InputError("the vocabulary has no token for the public text; give epsilon")
    tokens = tokens[((np.arange(_SAMPLE) + 0.5) * len(tokens) / _SAMPLE).astype(int)]
    step = mechanisms.perturbation_of(built)
    ours = step.func if step and np.isclose(step.args[1], 1) else None  # and at the ε asked
    if step and ours is mechanisms.perturb_by_weights:
        most = step.args[2]
        gaps = jnp.where(table.drawable, jnp.minimum(distances(table, tokens), most), jnp.inf)
        epsilon = _solve(lambda e: jnp.mean(1 / jnp.exp(-e / 2 * gaps).sum(1)), share)
    elif ours is mechanisms.perturb_by_laplace:
        epsilon = float(np.quantile([_least_epsilons(table, tokens, i) for i in range(4)], share))
    else:  # its law is not known, so it is run
        clean = jnp.asarray(tokens)
        epsilon = _solve(lambda e: np.mean(build(epsilon=e)(seeded_key(0), clean) == clean), share)
    if not 0 < epsilon < 1e9:
        raise InputError(f"no epsilon keeps a share of {share} with {vocabulary.name}")
    return float(f"{epsilon:.3g}")


def _solve(kept: Callable[[float], SupportsFloat], share: float) -> float:
    """Return the ε at which `kept` equals `share`, or 0 if there is none."""

    def excess(log: float) -> float:
        return float(kept(math.exp(log))) - share

    reached = excess(-20) < 0 < excess(20)
    return math.exp(scipy.optimize.brentq(excess, -20, 20, xtol=1e-4)) if reached else 0


def _least_epsilons(table: Table, tokens: np.ndarray, seed: int) -> np.ndarray:
    """Return the least ε at which `laplace` keeps each token, for one draw of its noise.

    With the noise n, x stays the nearest while ε ≥ 2n·(e_y − e_x)/d² for every y.
    """
    noise = mechanisms.unit_noise(seeded_key(seed), len(tokens), table.rows.shape[1])
    pull = einsum("td,vd->tv", noise, table.rows) - jnp.sum(noise * table.rows[tokens], 1)[:, None]
    gaps = distances(table, tokens)
    return np.asarray(
        jnp.max(jnp.where(table.drawable & (gaps > 0), 2 * pull / gaps**2, 0), axis=1)
    )


@functools.cache
def public_prose() -> str:
    """Return English prose that needs no download: the paragraphs of Python's reference."""
    from pydoc_data.topics import topics

    paragraphs = (part for text in topics.values() for part in text.split("\n\n"))
    running = (p for p in paragraphs if re.fullmatch(r"[A-Z][^*=|]{150,}\.", p) and "\n " not in p)
    return "\n\n".join(dict.fromkeys(" ".join(p.replace('"', "").split()) for p in running))
