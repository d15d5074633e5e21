"""Every entry point refuses a wrong key or array by name, and shows none of the private values."""

import functools
import traceback

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from dpjax import InputError, attention, audit, memory, noisyhead, privacy, text
from dpjax.attention.layer import PrivateCrossAttention
from dpjax.privacy.arrays import Sizes, check_key
from dpjax.text.vocabulary import make_table

MARKER = 7319
BUDGET = {"epsilon": 1, "delta": 1e-5}
ROWS, VECTOR, EXAMPLES = (np.full(shape, float(MARKER)) for shape in [(4, 2), (4,), (4, 3, 2)])
QUERIES, TOKENS = np.zeros((1, 2)), np.full(4, MARKER)
PROMPTS = {"x": EXAMPLES, "y": EXAMPLES[..., 0], "query": ROWS, "target": VECTOR}
CONTEXT, BANK = {"K": ROWS, "V": ROWS}, {"bank": ROWS, "queries": QUERIES}
KEY = {"key": np.array([0, 1], np.uint32)}

head = functools.partial(noisyhead.mechanism, "scalar", N=4, L=3, D=2, **BUDGET)
context = functools.partial(attention.mechanism, D=2, Dv=2, degree=1, **BUDGET)
bank = functools.partial(memory.mechanism, N=4, D=2, r=1, T=1, **BUDGET)
ranges = functools.partial(attention.range_mechanism, cells=4, weight_bound=1, **BUDGET)
distances = functools.partial(
    attention.distance_mechanism, p=1, D=2, cells=4, points=(0, 1), weight_bound=1, **BUDGET
)


@functools.cache
def vocabulary():
    return text.Vocabulary("line", "", None, make_table(np.arange(MARKER + 1.0)[:, None]))


def layer():
    return PrivateCrossAttention(1, 2, key_norm=1, value_norm=1, query_norm=1, rngs=nnx.Rngs(0))


# Each entry point, with arguments that it accepts.
ENTRIES = {
    "gaussian": (privacy.add_gaussian_noise, KEY | {"value": ROWS, "std": np.ones(2)}),
    "laplace": (privacy.add_laplace_noise, KEY | {"value": ROWS, "scale": np.ones(2)}),
    "clip_norm": (privacy.clip_norm, {"x": ROWS, "bound": np.ones((4, 1))}),
    "clip_value": (privacy.clip_value, {"x": ROWS, "bound": np.ones(2)}),
    "fit": (
        lambda key, **parts: noisyhead.fit(
            key, noisyhead.Prompts(**parts), method="scalar", **BUDGET
        ),
        KEY | PROMPTS,
    ),
    "head mechanism": (lambda key, **parts: head()(key, noisyhead.Prompts(**parts)), KEY | PROMPTS),
    "predict": (
        lambda **parts: noisyhead.predict(noisyhead.Head(np.eye(2)), noisyhead.Prompts(**parts)),
        PROMPTS,
    ),
    "sample_features": (lambda key: noisyhead.sample_features(key, 2, 2, 2), KEY),
    "fit_table": (
        lambda key: noisyhead.fit_table(
            key,
            {"t": [0, 0, 1, 1], "x": VECTOR, "y": VECTOR},
            task="t",
            target="y",
            T=1,
            method="noisyhead",
            **BUDGET,
        ),
        KEY,
    ),
    "release": (functools.partial(attention.release, degree=1, **BUDGET), KEY | CONTEXT),
    "sketch": (lambda key, K, V: context()(key, (K, V)), KEY | CONTEXT),
    "tree": (lambda key, K, V: context("tree", cells=2)(key, (K, V)), KEY | CONTEXT),
    "attend": (
        lambda Q: attention.attend(context()(KEY["key"], (ROWS, ROWS)), Q),
        {"Q": QUERIES},
    ),
    "stream": (
        lambda key, K, V: attention.append(
            attention.open_stream(key, context("causal", max_length=4)), K, V
        ),
        KEY | CONTEXT,
    ),
    "session": (
        lambda key, K, V, Q: attention.Session(
            key, context("per_query", degree=None, max_queries=1), K, V
        ).attend(Q),
        KEY | CONTEXT | {"Q": QUERIES},
    ),
    "layer": (
        lambda key, context: layer().release(key, context, **BUDGET),
        KEY | {"context": ROWS},
    ),
    "ranges": (
        lambda key, cell, weight: ranges()(key, (cell, weight)),
        KEY | {"cell": TOKENS, "weight": VECTOR},
    ),
    "distances": (lambda key, x, w: distances()(key, (x, w)), KEY | {"x": ROWS, "w": VECTOR}),
    "retrieve": (functools.partial(memory.retrieve, r=1, T=1, **BUDGET), KEY | BANK),
    "memory mechanism": (lambda key, **data: bank()(key, tuple(data.values())), KEY | BANK),
    "diagnose": (
        lambda key, **data: memory.diagnose(bank("global"), key, tuple(data.values())),
        KEY | BANK,
    ),
    "sanitize": (
        lambda key, document: text.sanitize(key, document, vocabulary(), epsilon=1).tokens,
        KEY | {"document": TOKENS},
    ),
    "text mechanism": (
        lambda key, tokens: text.mechanism(embeddings=vocabulary(), epsilon=1)(key, tokens),
        KEY | {"tokens": TOKENS},
    ),
    "audit": (
        lambda K, V: audit.audit(context(), (K, V), (K, V), runs=4).lower_bound,
        CONTEXT,
    ),
}
BAD_KEYS = {
    "a seed": lambda _: MARKER,
    "None": lambda _: None,
    "a generator": lambda _: np.random.default_rng(0),
    "a list": lambda _: [0, MARKER],
    "several": lambda key: jax.random.split(jax.random.wrap_key_data(key), 3),
    "the data": lambda _: ROWS,
}
BAD_ARRAYS = {
    "text": lambda x: np.full(x.shape, f"n{MARKER}"),
    "ragged": lambda x: [[MARKER], [MARKER, MARKER]],
    "rank": lambda x: x.ravel()[0] if x.ndim < 3 else x[0],
    "empty": lambda x: x[:0],
    "longer": lambda x: np.concatenate([x, x]),
    "wider": lambda x: np.concatenate([x, x], -1),
}
# For each argument, the faults of shape that are its own. Any array may be text or ragged.
SHAPE_FAULTS = {
    "K": ["rank", "empty"],
    "V": ["rank", "empty", "longer"],
    "Q": ["rank", "wider"],
    "y": ["rank", "empty", "longer", "wider"],
    "query": ["rank", "empty", "longer", "wider"],
    "target": ["rank", "empty", "longer"],
    "context": ["rank", "empty", "wider"],
    "cell": ["rank", "empty"],
    "weight": ["rank", "empty", "longer"],
    "w": ["rank", "empty", "longer"],
    "bank": ["rank", "empty"],
    "queries": ["rank", "empty", "wider"],
    "states": ["rank", "wider"],
    "document": ["rank", "empty"],
    "tokens": ["rank", "empty"],
    "std": ["longer"],
    "scale": ["longer"],
    "bound": ["longer"],
}
MISUSES = [
    (entry, name, fault)
    for entry, (_, arguments) in ENTRIES.items()
    for name in arguments
    for fault in (BAD_KEYS if name == "key" else ["text", "ragged", *SHAPE_FAULTS.get(name, [])])
    if (entry, name, fault) != ("gaussian", "value", "ragged")  # a list is a pytree there
    and (entry, name, fault) != ("laplace", "value", "ragged")
] + [("clip_norm", "x", "rank"), ("fit", "x", "rank"), ("distances", "x", "empty")]


@pytest.mark.parametrize(("entry", "name", "fault"), MISUSES)
def test_misuse_names_the_argument_and_hides_its_values(entry, name, fault):
    call, arguments = ENTRIES[entry]
    spoilt = (BAD_KEYS if name == "key" else BAD_ARRAYS)[fault](arguments[name])
    # Jit refuses text before a kernel can see which part of its data that is.
    named = rf"^({name}|data) " if fault == "text" else rf"^{name} "
    with pytest.raises(InputError, match=named) as refusal:
        call(**arguments | {name: spoilt})
    with_causes = "".join(traceback.format_exception(refusal.value, limit=0))
    assert str(MARKER) not in with_causes


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES)
def test_lists_and_raw_keys_give_what_arrays_and_typed_keys_do(entry):
    call, arguments = ENTRIES[entry]
    typed = {k: jax.random.wrap_key_data(x) if k == "key" else x for k, x in arguments.items()}
    plain = {k: x if k in ("key", "value") else x.tolist() for k, x in arguments.items()}
    chex.assert_trees_all_close(call(**plain), call(**typed), rtol=1e-5)


@pytest.mark.parametrize("data", [None, 3.0, (ROWS,)], ids=["None", "a number", "one part"])
@pytest.mark.parametrize("build", [head, context, bank, ranges, distances])
def test_data_of_another_form_is_refused(build, data):
    with pytest.raises(InputError, match=r"^(data|prompts) must be"):
        build()(KEY["key"], data)


def test_a_kernel_that_needs_no_jax_key_takes_what_it_likes():
    noisyhead.fit(None, noisyhead.Prompts(**PROMPTS), method="zero", **BUDGET)
    own = privacy.Mechanism(lambda generator, words: len(words) + generator.laplace(), None)
    own(np.random.default_rng(0), ["some", "text"])


def test_a_kernels_own_error_is_kept():
    with pytest.raises(TypeError, match="unsupported operand"):
        privacy.Mechanism(lambda key, words: words - 1, None)(KEY["key"], "text")


def test_sizes_are_checked_with_chex_switched_off():
    chex.disable_asserts()
    try:
        with pytest.raises(InputError, match="V must have shape"):
            context()(KEY["key"], (ROWS, np.ones((4, 9))))
    finally:
        chex.enable_asserts()


def test_checks_leave_nothing_in_compiled_code():
    def checked(key, x):
        check_key(key)
        return Sizes().check("x", x, "N D")

    assert not jax.make_jaxpr(checked)(KEY["key"], ROWS).eqns
