"""Private attention on a real decoder's heads, against exact attention over a private passage.

The unit is one position's key and value, as one query head sees it. Only in layer 0 is that a
token: later layers mix each token into every row after it. The queries come from a public text that
is read apart from the passage, and every centre, bound and projection from another.
"""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
import scipy.special

from dpjax import attention, lm, sweep
from dpjax.attention.problem import Context
from dpjax.errors import InputError, count
from dpjax.experiments.attention import common
from dpjax.experiments.common import with_baselines
from dpjax.io.cache import until_edited
from dpjax.io.documents import read_text
from dpjax.lm.hub import Files
from dpjax.lm.shapes import read_shape
from dpjax.lm.tokenizer import Tokenizer
from dpjax.privacy import Mechanism, seeded_key
from dpjax.privacy.secure_keys import numpy_generator
from dpjax.text.calibration import public_prose

if TYPE_CHECKING:
    from dpjax.lm.decoder import Decoder

_LOGITS = 6.0  # the width of the range that per_query keeps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    method: str = "sketch"
    epsilon: float = 1.0
    delta: float = 1e-5
    L: int = 1024
    M: int = 8  # queries
    layer: int = 0
    group: int = 1
    clipped: float = 0.05  # per_query: the share of public logits above its range
    D: int = 8  # sketch: of the projection
    degree: int = 1
    reach: float = 2.0  # sketch: of the logits, either way
    model: str = lm.DEFAULT_MODEL
    data: Path | None = None
    options: str | None = None


# Q, K and V from one layer of a decoder, for a private passage and for public text.

_ASKING = 256  # public tokens that follow the passage, of which M are the queries


class Rows(NamedTuple):
    """The queries, keys and values of one text."""

    Q: np.ndarray  # times the softmax's scale
    K: np.ndarray
    V: np.ndarray


class Head(NamedTuple):
    """What one query head sees of the private passage, and of a public text."""

    private: Rows  # Q is public here too
    public: Rows


def check_sizes(config: Config) -> int:
    """Refuse sizes that the model or the text cannot supply, and return the heads' depth."""
    shape = read_shape(Files.of(config.model).json("config.json"), config.model)
    if count("layer", config.layer, least=0) >= shape.layers:
        raise InputError(f"{config.model} has layers 0 to {shape.layers - 1}, got {config.layer}")
    if count("M", config.M) > _ASKING or not shape.depth <= config.L < shape.window - _ASKING:
        raise InputError(
            f"M must be at most {_ASKING}, and L from {shape.depth} to {shape.window - _ASKING - 1}"
        )
    if len(private := _tokens(config.model, config.data)[0]) < config.L:
        raise InputError(
            f"the text has {len(private):,} tokens, under L={config.L}; give data=FILE"
        )
    return shape.depth


def draw_heads(rng: np.random.Generator, config: Config) -> list[Head]:
    """Draw a passage and M public queries, and return each head's rows."""
    private = _tokens(config.model, config.data)[0]
    start = rng.integers(len(private) - config.L + 1)
    _, K, V = _layer_rows(config.model, config.layer, private[start : start + config.L], 0)
    public = _public_rows(config.model, config.layer, config.L)
    Q = public.Q[:, rng.choice(_ASKING, config.M, replace=False)]
    return [
        Head(Rows(*own), Rows(*other))
        for own, other in zip(zip(Q, K, V, strict=True), zip(*public, strict=True), strict=True)
    ]


@functools.lru_cache(maxsize=1)
def _public_rows(model: str, layer: int, L: int) -> Rows:
    """Return a public text's keys at the passage's positions, and queries at later ones.

    The positions must match, since they rotate the keys.
    """
    tokens = _tokens(model, None)[1]
    _, K, V = _layer_rows(model, layer, np.resize(tokens[_ASKING:], L), 0)
    return Rows(_layer_rows(model, layer, tokens[:_ASKING], L).Q, K, V)


def _layer_rows(model: str, layer: int, tokens: np.ndarray, offset: int) -> Rows:
    """Return a layer's Q, K and V for these tokens, each of shape (heads, tokens, depth).

    A public token goes first, since most heads put their spare weight on the first token.
    """
    from dpjax.lm.generate import heads_at  # Flax is slow to import

    decoder, sink = _decoder(model), _tokens(model, None)[1][:1]
    Q, K, V = (
        np.asarray(x)[0, 1:].swapaxes(0, 1)
        for x in heads_at(decoder, np.r_[sink, tokens][None], layer, offset)
    )
    shared = len(Q) // len(K)
    return Rows(Q * Q.shape[-1] ** -0.5, K.repeat(shared, 0), V.repeat(shared, 0))


@until_edited
def _tokens(model: str, data: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the private and the public tokens. Without a file, each is half of our prose."""
    tokenizer = Tokenizer(Files.of(model))
    public, rest = np.array_split(tokenizer.encode(public_prose()), 2)
    return tokenizer.encode(" ".join(read_text(data).split())) if data else rest, public


@functools.lru_cache(maxsize=1)
def _decoder(model: str) -> "Decoder":
    """Load the model, once."""
    from dpjax.lm.decoder import load_decoder

    return load_decoder(model)


# The experiment on those heads.


def public(problem: attention.Problem) -> Mechanism:
    """Answer with a public text's mean value, on which the values are centred."""
    return Mechanism(lambda key, context: jax.numpy.zeros((len(context.Q), problem.Dv)), None)


FAMILY = with_baselines(attention.FAMILY, common.mean, public)


def prepare(config: Config) -> sweep.Setup:
    """Set up a method with a release on projections, and any other on whole heads."""
    depth = check_sizes(config)
    if not 0 <= config.clipped < 1:
        raise InputError(f"clipped must be at least 0 and below 1, got {config.clipped}")
    if count("D", config.D) > depth:
        raise InputError(f"D must be at most the heads' depth, {depth}")
    facts = {key: getattr(config, key) for key in ("epsilon", "delta", "group", "M")}
    problem = attention.Problem(
        N=config.L,
        D=config.D,
        Dv=depth,
        keys=1.0,
        values=1.0,
        queries=config.reach,
        scale=1,
        **facts,
    )
    # Slots should stand for this attention, and not fit the values.
    mechanism = sweep.mechanism_for(FAMILY, config, problem, defaults={"sharpness": 1.0})
    shapes = [(config.L, config.D), (config.L, depth), (config.M, config.D)]
    rows = Context.of(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    if whole := isinstance(jax.eval_shape(mechanism, seeded_key(0), rows), jax.ShapeDtypeStruct):
        problem = dataclasses.replace(problem, D=depth + 1)
        mechanism = sweep.mechanism_for(FAMILY, config, problem, defaults={"logits": (-_LOGITS, 0)})
    guarantee = mechanism.guarantee and dataclasses.replace(
        mechanism.guarantee, unit=f"{mechanism.guarantee.unit} of one query head"
    )
    return sweep.Setup((config, mechanism, whole), guarantee, folders=["model"])


def data(key: jax.Array, config: Config) -> list[Head]:
    """Draw a passage, and return each head's rows."""
    return draw_heads(numpy_generator(key), config)


def trial(
    key: jax.Array, heads: list[Head], args: tuple[Config, Mechanism, bool]
) -> dict[str, float]:
    """Return the errors over all heads, and how many rows a usual query attends to."""
    errors, means, widths = [], [], []
    for head_key, head in zip(jax.random.split(key, len(heads)), heads, strict=True):
        (Q, K, V), _ = head
        weights = scipy.special.softmax(Q @ K.T, axis=1)
        errors.append(np.mean((_answers(head_key, head, *args) - weights @ V) ** 2))
        means.append(np.mean((V.mean(0) - weights @ V) ** 2))
        widths.append(1 / np.sum(weights**2, axis=1))
    ratios = np.sqrt(np.divide(errors, means))
    return {
        "rmse": np.sqrt(np.mean(errors)),
        "against_mean": float(np.median(ratios)),
        "best_head": ratios.min(),
        "rows_attended": float(np.median(widths)),
    }


def _answers(
    key: jax.Array, head: Head, config: Config, mechanism: Mechanism, whole: bool
) -> np.ndarray:
    """Return one head's private answers, after scaling its rows by the public text's."""
    (Q, K, V), public = head
    centre = public.V.mean(0)
    radius = np.median(np.linalg.norm(public.V - centre, axis=1))
    if whole:
        # One more coordinate lowers each query's logits into the range, and cancels in the softmax.
        top = np.quantile(Q @ public.K.T, 1 - config.clipped, axis=1)
        Q, K = np.c_[Q, -top], np.c_[K, np.ones(len(K))]
    else:
        for_queries, for_keys = _projections(public.Q, public.K - public.K.mean(0), config.D)
        Q, K = Q @ for_queries, (K - public.K.mean(0)) @ for_keys
    rows = (jax.numpy.asarray(x, np.float32) for x in (Q, K, (V - centre) / radius))
    return centre + radius * np.asarray(common.answers(key, mechanism, *rows))


def _projections(Q: np.ndarray, K: np.ndarray, D: int) -> tuple[np.ndarray, np.ndarray]:
    """Return maps of queries and keys to the D dimensions that best keep their logits.

    They are scaled so that the median key has norm 1.
    """
    Rq, Rk = (np.linalg.qr(x.astype(float)).R for x in (Q, K))
    left, sizes, right = np.linalg.svd(Rq @ Rk.T, full_matrices=False)
    roots = np.sqrt(np.maximum(sizes[:D], 1e-12))
    for_queries, for_keys = Rk.T @ right[:D].T / roots, Rq.T @ left[:, :D] / roots
    norm = np.median(np.linalg.norm(K @ for_keys, axis=1))
    return for_queries * norm, for_keys / norm


experiment = sweep.Experiment(
    config=Config,
    family=FAMILY,
    prepare=prepare,
    data=data,
    data_keys=("L", "M", "layer", "model", "data"),
    trial=trial,
    metrics=("rmse", "against_mean", "best_head", "rows_attended"),
    jit=False,
)
