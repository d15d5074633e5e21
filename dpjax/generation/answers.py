"""One answer from a few records, written token by token with any rule."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from dpjax.errors import InputError
from dpjax.generation.reader import Panel, Reader
from dpjax.generation.rules import ABSTAIN, FAMILY, Logits, Problem
from dpjax.privacy import Mechanism, Method, Release
from dpjax.privacy.arrays import using
from dpjax.privacy.ledger import check_delta
from dpjax.privacy.mechanism import label_for, run
from dpjax.privacy.secure_keys import is_strong


@dataclasses.dataclass(frozen=True)
class Answer(Release):
    """What the records wrote together.

    Attributes:
        text: What follows the opening, or None if too few records agreed on some token of it.
        guarantee: None if it is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    text: str | None


def answer(
    key: jax.Array,
    texts: Iterable[str],
    opening: str,
    *,
    epsilon: float,
    delta: float,
    method: str | Method = "vote",
    crowd: int = 50,
    reader: Reader | None = None,
    **options: Any,
) -> Answer:
    """Continue an opening from all of these records, by a rule that chooses each token.

    Each call spends the budget again, spread over the reader's `answer_tokens`. For many questions
    use `write_notes` or a `Store`, which need far fewer records.

    Args:
        key: A JAX key, used once. Take `privacy.fresh_key()` for an answer that will be published.
        texts: The records. Whether one is among them must not depend on the others, as it would
            if they were the nearest k.
        opening: The public start of the answer, such as "The diagnosis is".
        epsilon: The budget of the whole answer.
        delta: Likewise.
        method: A name in `FAMILY.methods`, `module:attr`, or a function of your own.
        crowd: A public guess at the number of records, for rules that divide by one.
        reader: The language model; by default `Reader()`.
        **options: The method's own.

    Returns:
        The answer, with its guarantee.
    """
    reader = reader or Reader()
    sizes = {"V": reader.V, "tokens": reader.answer_tokens, "crowd": crowd}
    rule = FAMILY.build(method, Problem(epsilon=epsilon, delta=delta, **sizes), **options)
    if is_strong(key):
        check_delta(rule.guarantee, None)
    with using(key):
        return write(key, rule, reader, texts, opening)


def write(
    key: jax.Array, rule: Mechanism, reader: Reader, texts: Iterable[str], opening: str
) -> Answer:
    """Return the answer of a rule that is calibrated for the reader's `answer_tokens` or more."""
    panel, text = Panel(reader, texts, opening), None
    for own_key in jax.random.split(key, reader.answer_tokens):
        drawn, flaw = run(rule, own_key, Logits(*panel.logits()))
        token = np.asarray(drawn)
        if token.shape or token.dtype.kind not in "iu" or not ABSTAIN <= token < reader.V:
            raise InputError(f"a rule must return one token below {reader.V}, or -1 to abstain")
        if token == ABSTAIN:
            break
        if panel.write(int(token)):
            text = panel.answer
            break
    return Answer(text, guarantee=rule.guarantee, noise=label_for(rule, flaw))
