"""The manual's page on private training, and the trainer's accuracy beside jax-privacy's."""

import contextlib
import functools
import io
import re

import dp_accounting
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from support import ROOT, blocks

from dpjax import lm, privacy
from dpjax.audit import audit

pytestmark = pytest.mark.slow

CODE = "\n".join(blocks("docs/private-training.md", "python"))


@pytest.fixture(scope="module")
def page(tiny, tmp_path_factory):
    """Return the names that the examples define, with a tiny decoder, and what they print."""
    names, printed = {"__name__": "example"}, io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(printed):
        patch.setattr(lm, "Local", functools.partial(lm.Local, tiny))
        patch.chdir(tmp_path_factory.mktemp("page"))
        exec(CODE, names)
    return names, printed.getvalue()


@pytest.mark.guards
def test_the_examples_print_what_they_say(page):
    assert page[1].splitlines() == re.findall(r"print\(.*\)  # (.*)", CODE)


def test_lora_changes_the_layers_projections_and_nothing_else(page):
    before, after = page[0]["local"].decoder.weights(), page[0]["tuned"].value.weights()
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if name.endswith("_proj.weight")}


def test_a_tuned_decoder_comes_back_from_its_file(page, tmp_path):
    tuned, start = page[0]["tuned"], page[0]["local"].decoder.with_adapters(rank=8)
    privacy.save(tmp_path / "tuned", tuned)
    loaded = privacy.load(tmp_path / "tuned", like=start)
    np.testing.assert_equal(loaded.value.weights(), tuned.value.weights())


def test_correlated_noise_spends_its_budget_and_no_more(page):
    """The two records' gradients are clipped, and opposite."""
    a, b = (jax.tree.map(np.copy, page[0]["data"]) for _ in range(2))
    a["x"][0], b["x"][0] = 1e3, -1e3
    found = audit(page[0]["correlated"], a, b, runs=0).inside
    assert (found.verdict, found.calls) == ("covered", 100)
    assert 0.999 < found.share <= 1


def test_accuracy_is_jax_privacys_at_the_same_epsilon(monkeypatch):
    """Noise decides the accuracy here: with a fifth more of it, the peer is clearly worse."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks import training

    N, batch, steps = 1000, 100, 50
    x = np.random.default_rng(0).normal(size=(N + 5000, 32)).astype(np.float32)
    y, rngs = x[:, :4].argmax(1), nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(32, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 4, rngs=rngs))

    def loss(model, record):
        return optax.softmax_cross_entropy_with_integer_labels(model(record[0]), record[1])

    def accuracy(train):
        return np.mean([np.mean(train(i)(x[N:]).argmax(1) == y[N:]) for i in range(24)])

    def event(multiplier):
        step = dp_accounting.GaussianDpEvent(multiplier)
        sampled = dp_accounting.PoissonSampledDpEvent(batch / N, step)
        return dp_accounting.SelfComposedDpEvent(sampled, steps)

    multiplier = dp_accounting.calibrate_dp_mechanism(
        functools.partial(dp_accounting.pld.PLDAccountant, value_discretization_interval=1e-3),
        event,
        training.BUDGET["epsilon"],
        training.BUDGET["delta"],
        dp_accounting.ExplicitBracketInterval(2, 5),
        tol=1e-3,
    )
    task = training.Task(model, loss, (x[:N], y[:N]), steps)
    ours = training.ours(task, batch)
    peer, noisier = (training.peer(task, batch, z * multiplier, 20) for z in (1, 1.2))
    theirs, worse = accuracy(lambda _: peer()), accuracy(lambda _: noisier())
    seeded = accuracy(lambda i: ours(privacy.seeded_key(i), task.data).value)
    keys = (privacy.secure_keys.wrap(np.full(8, i, np.uint32)) for i in range(24))
    monkeypatch.setattr(privacy.secure_keys, "_process_secret", lambda _: "")
    fresh = accuracy(lambda _: ours(next(keys), task.data).value)
    print(f"{theirs=:.3f} {worse=:.3f} {seeded=:.3f} {fresh=:.3f}")
    assert worse < theirs - 0.02
    assert (seeded, fresh) == pytest.approx((theirs, theirs), abs=0.015)
