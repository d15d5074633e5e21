"""The text family: choosing a mechanism, and making a release with it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dpjax.errors import InputError, check_type
from dpjax.privacy import Family, Mechanism, Method
from dpjax.privacy.arrays import using
from dpjax.privacy.family import name_of
from dpjax.privacy.mechanism import label_for, run, run_bound
from dpjax.privacy.release import SEEDED
from dpjax.privacy.secure_keys import is_strong
from dpjax.text.mechanisms import (
    Problem,
    checked_tokens,
    exponential,
    laplace,
    neighbours,
    perturbation_of,
    truncated,
)
from dpjax.text.release import Release
from dpjax.text.vocabulary import Table, Vocabulary

FAMILY = Family(
    name="text",
    problem=Problem,
    methods={each.__name__: each for each in (exponential, laplace, truncated)},
    neighbours=neighbours,
)
"""Its problem, methods and hardest neighbours."""


def mechanism(
    method: str | Method = "exponential",
    *,
    embeddings: Vocabulary | Table | ArrayLike,
    epsilon: float,
    **options: Any,
) -> Mechanism:
    """Set up the random replacement of tokens by ones with nearby embeddings.

    For two sequences of one length, the log-ratio of any output's probability is at most ε times
    the sum of the distances between their embeddings. That is metric privacy, so this ε is not
    comparable with that of (ε, δ)-privacy. The length is not hidden. There is no δ: with a fresh
    key, our methods draw from their laws exactly.

    Args:
        method: A name in `FAMILY.methods`, `module:attr`, or a function of your own.
        embeddings: Public: a vocabulary, or any matrix with a row for each token, (V, D).
        epsilon: For each unit of distance. `inf` means no noise and no guarantee.
        **options: The method's own. `truncated` has `cap`: a distance counts up to that, by default
            the vocabulary's median.

    Returns:
        A mechanism: call it with a key and a vector of tokens, for as many noisy ones.

    Examples:
        >>> from dpjax import text
        >>> print(text.mechanism(embeddings=[[0.0], [0.1], [5.0]], epsilon=2).guarantee)
        metric DP, with epsilon=2 per unit of embedding distance
    """
    return FAMILY.build(method, Problem(table=embeddings, epsilon=epsilon), **options)


def sanitize(
    key: jax.Array,
    document: str | ArrayLike,
    vocabulary: Vocabulary,
    *,
    epsilon: float,
    method: str | Method = "exponential",
    progress: Callable[[int], None] = lambda _: None,
    **options: Any,
) -> Release:
    """Add noise to every token of a text, so that it can be shown to an untrusted reader.

    The guarantee is the metric one of `mechanism`. A token may come out unchanged, and at a large
    ε most do. It is the first stage of DP-MIND (arXiv 2610.13132); `read` and `restore` follow.

    Args:
        key: `dpjax.privacy.fresh_key()`, for text that will be sent.
        document: The private text, or its tokens, (length,).
        vocabulary: From `load_vocabulary`.
        epsilon: For each unit of embedding distance; see `epsilon_for`.
        method: As for `mechanism`.
        progress: Called with the tokens done since its last call.
        **options: As for `mechanism`.

    Returns:
        The release: as many noisy tokens, with their `text` and `guarantee`.

    Examples:
        A toy model of four words stands in for `text.load_vocabulary()`, which downloads one.

        >>> import json, pathlib, tempfile
        >>> import numpy as np
        >>> from safetensors.numpy import save_file
        >>> from dpjax import privacy, text
        >>> words = {"Ann": 0, "Bob": 1, "sings": 2, "?": 3}
        >>> rows = np.float32([[0.0], [0.001], [50.0], [100.0]])  # the names are close
        >>> model = {"type": "WordLevel", "vocab": words, "unk_token": "?"}
        >>> tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
        ...     save_file({"wte.weight": rows}, f"{folder}/model.safetensors")
        ...     vocabulary = text.load_vocabulary(folder)
        >>> release = text.sanitize(privacy.seeded_key(0), "Ann sings " * 20, vocabulary, epsilon=1)
        >>> "Bob sings" in release.text
        True
        >>> text.restore("Bob sings", release, "Ann sings " * 20)
        'Ann sings'
    """
    check_type("vocabulary", vocabulary, Vocabulary, "text.load_vocabulary")
    built = mechanism(method, embeddings=vocabulary, epsilon=epsilon, **options)
    tokens = vocabulary.encode(document) if isinstance(document, str) else document
    return release_by(built, name_of(method), key, tokens, vocabulary, progress)


def release_by(
    built: Mechanism,
    name: str,
    key: jax.Array,
    tokens: ArrayLike,
    vocabulary: Vocabulary,
    progress: Callable[[int], None] = lambda _: None,
) -> Release:
    """Run a mechanism on the tokens, and return its release under the method's `name`."""
    V = len(vocabulary.table.rows)
    clean = checked_tokens(tokens, V, "document")
    with using(key):
        if perturbation_of(built) is None:
            drawn, flaw = run(built, key, jnp.asarray(clean))
            noise = label_for(built, flaw)
            progress(len(clean))
        else:  # ours draw in NumPy, which no trace can follow
            drawn = run_bound(built, key, clean, progress)
            noise = built.noise if is_strong(key) else SEEDED
    noisy = np.asarray(drawn)
    if (
        noisy.shape != clean.shape
        or noisy.dtype.kind not in "iu"
        or not 0 <= noisy.min() <= noisy.max() < V
    ):
        raise InputError(f"{name} must return one token from 0 to {V - 1} for each that it gets")
    cap = built.settings.get("cap")
    return Release(noisy, vocabulary, name, cap, guarantee=built.guarantee, noise=noise)
