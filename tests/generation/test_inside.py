"""The audit from inside, through the whole path: a model, an encoder and the exact sampler.

Both neighbours run with one audit key, and the second gets the first's noisy sums. Each sum then
differs by the added record alone, unless that record has changed what another one says.
"""

import math

import numpy as np
import pytest
from jax.random import key_data, split

from dpjax import InputError, generation, lm
from dpjax.audit.tape import Tape
from dpjax.generation.votes import split_budget
from dpjax.lm.isolation import check_encoder
from dpjax.privacy import secure_keys

BUDGET = {"epsilon": 30, "delta": 1e-5, "adjacency": "add_remove"}
ILLNESSES = ["Snurflitis", "Blergopox"]
ASIDES = ["", "It rained. " * 3, "We talked for a long while about the garden. " * 12]


def records(asides):
    stories = [f"{aside}Patient {i} has a cough." for i in range(6) for aside in asides]
    return [f"{story} The diagnosis is {ILLNESSES[i % 2]}." for i, story in enumerate(stories)]


def spent(mechanism, first, second):
    """The μ that the pair spends, as a share of the most that the guarantee allows."""
    leader = Tape(seed=(0, 0)).run(mechanism, first)
    follower = Tape(seed=(0, 0), leader=leader).run(mechanism, second)
    assert not follower.unmatched
    assert not any(gap.scale_differs for gap in follower.gaps.values())
    assert np.array_equal(leader.output, follower.output)
    mu = math.hypot(*(gap.shifts[0] for gap in follower.gaps.values()))
    return mu * split_budget(**BUDGET).std


def notes_by(reader, encoder):
    def mechanism(key, texts):
        fields, models = ["The diagnosis is"], {"reader": reader, "encoder": encoder}
        notes = generation.write_notes(key, texts, fields, **BUDGET, **models)
        assert notes.texts
        return notes.keys, notes.centre, notes.support

    return mechanism


def store_by(reader, model, encoder):
    def mechanism(key, texts):
        seeds = iter(secure_keys.seeds_of(np.asarray(key_data(split(key, 999)))))
        store = generation.Store(None, votes=3, model=model, encoder=encoder, **BUDGET)
        vars(store).update(_seed=seeds.__next__, _reader=reader)
        store.insert(range(len(texts)), texts)
        return np.array([len(store.ask(texts[-1], "The diagnosis is") or "") for _ in range(3)])

    return mechanism


def test_a_record_spends_its_budget_and_no_more_with_tiny_models(tiny, encoder):
    reader = generation.Reader(tiny, record_tokens=80, answer_tokens=5, cache=False)
    texts = records(ASIDES)
    drafts = reader.drafts(texts, ["The diagnosis is"])
    texts += [texts[drafts.index(max(drafts))]] * 12  # a random model agrees only on copies
    assert 0.99 < spent(notes_by(reader, encoder), texts, [texts[-1], *texts]) <= 1
    assert 0.5 < spent(store_by(reader, tiny, encoder), texts, [texts[-1], *texts]) <= 1


@pytest.mark.slow
def test_with_the_real_models_and_records_of_very_different_lengths(smol):
    reader, texts = generation.Reader(lm.DEFAULT_MODEL, cache=False), records(ASIDES)
    long = "We talked. " * 140 + texts[0]
    for added in ("The diagnosis is Snurflitis.", long):
        assert 0.99 < spent(notes_by(reader, lm.DEFAULT_ENCODER), texts, [added, *texts]) <= 1
    store = store_by(reader, lm.DEFAULT_MODEL, lm.DEFAULT_ENCODER)
    assert 0.5 < spent(store, texts, [texts[-1], *texts]) <= 1

    def logits(texts):
        return generation.reader.Panel(reader, texts, "The diagnosis is").logits()[0]

    assert np.array_equal(logits([long, *texts])[1:], logits(texts))


def test_an_encoder_whose_rounding_depends_on_the_batch_is_refused(monkeypatch):
    monkeypatch.setattr(lm, "embed", lambda x, *_, **__: np.full((len(x), 2), 1 + 1e-9 * len(x)))
    with pytest.raises(InputError, match="depends on the others"):
        check_encoder("uneven")
