"""GRPO's loss against arithmetic by hand, and the learner against the plain decoder."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from dpjax.lm.decoder import load_decoder
from dpjax.lm.hub import documents_of, write_model
from dpjax.text.training.grpo import advantages
from dpjax.text.training.learner import Learner, Objective, Turn, token_losses

OBJECTIVE = Objective(prompt_tokens=6, reply_tokens=3, micro_batch=2, temperature=0.8, kl=0.1)
TURNS = [Turn([5, 6, 7], [8, 257], 1.5), Turn([1] * 6, [2, 3, 4], -0.5), Turn([9], [7], -1.0)]


def learner_of(tiny, rank=0, **changes):
    objective = dataclasses.replace(OBJECTIVE, **changes)
    return Learner(load_decoder(tiny), objective, rank, np.random.default_rng(0))


def plain_log_probs(decoder, turns):
    tokens = np.array(
        [[*t.prompt, *t.reply] + [0] * (9 - len(t.prompt) - len(t.reply)) for t in turns]
    )
    every = jax.nn.log_softmax(decoder(tokens) / 0.8)
    return jnp.stack(
        [
            every[i, len(t.prompt) - 1 + np.arange(len(t.reply)), t.reply].sum()
            for i, t in enumerate(turns)
        ]
    )


def test_advantages():
    rewards = np.array([[1, 0, 0, 0], [0.1, 0.1, 0.1, 0.1], [0.3, 0.1 + 0.2, 0.3, 0.3]])
    root = math.sqrt(3)
    np.testing.assert_allclose(advantages(rewards)[0], [root, -1 / root, -1 / root, -1 / root])
    assert not advantages(rewards)[1:].any()


def test_the_loss_and_its_gradient_by_hand():
    """In both rows the ratios are 1.1, 1.5 and ½, and the reference over the policy 1, 2 and ½."""
    now = np.log([[0.22, 0.3, 0.1]] * 2)
    old, reference = np.log([[0.2] * 3] * 2), np.log([[0.22, 0.6, 0.05]] * 2)

    def losses(now):
        return token_losses(now, old, reference, np.array([2, -1]), now < 0, clip=0.2, kl=0.1)[0]

    kl = 0.1 * np.array([0, 1 - math.log(2), math.log(2) - 0.5])
    np.testing.assert_allclose(
        losses(now), kl - np.array([[2.2, 2.4, 1], [-1.1, -1.5, -0.8]]), atol=1e-6
    )
    # A token that is clipped keeps only its KL term, 0.1·(1 − reference/policy).
    gradient = np.array([[-2.2, 0, -1.0], [1.1, 1.5, 0]]) + np.array([0, -0.1, 0.05])
    np.testing.assert_allclose(jax.grad(lambda x: losses(x).sum())(now), gradient, atol=1e-6)


def test_what_was_not_generated_has_no_loss_whatever_it_holds():
    now, nowhere = jnp.array([[jnp.nan, -jnp.inf, -500.0]]), np.zeros((1, 3), bool)

    def loss(now):
        return token_losses(now, 0 * now, 0 * now, np.ones(1), nowhere, clip=0.2, kl=1)[0].sum()

    value, gradient = jax.value_and_grad(loss)(now)
    assert value == 0
    assert not np.asarray(gradient).any()


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"micro_batch": 4, "remat": True}])
def test_the_gradient_is_the_plain_decoders(tiny, changes):
    """After one step, Adam's first moment is a tenth of the gradient, once that is clipped."""
    learner, (graph, weights) = learner_of(tiny, **changes), nnx.split(load_decoder(tiny))
    advantage = np.array([turn.advantage for turn in TURNS])
    loss = jax.grad(lambda w: -plain_log_probs(nnx.merge(graph, w), TURNS) @ advantage / 6)
    expected = jax.tree.leaves(jax.jit(loss)(weights))
    norm = math.sqrt(sum(np.sum(np.square(leaf)) for leaf in expected))
    assert learner.learn(TURNS, 1e-3)["gradient_norm"] == pytest.approx(norm, rel=1e-4)
    for moment, leaf in zip(learner.state()[len(expected) + 1 :], expected, strict=False):
        np.testing.assert_allclose(moment, 0.1 * np.asarray(leaf) / max(norm, 1), atol=1e-6)


@pytest.mark.parametrize(
    "turns", [[turn._replace(advantage=0) for turn in TURNS], [Turn([1, 2], [], 3.0)], []]
)
def test_equal_rewards_empty_replies_and_padding_move_nothing(tiny, turns):
    learner = learner_of(tiny, kl=0)
    assert learner.learn(turns, 0.1) == {"kl": 0, "gradient_norm": 0}
    for name, array in load_decoder(tiny).weights().items():
        np.testing.assert_array_equal(learner.decoder().weights()[name], array)


@pytest.mark.slow
def test_more_updates_stop_at_the_clip(tiny):
    gains = []
    for clip in (0.05, 100):
        learner, turns = learner_of(tiny, kl=0, clip=clip), [Turn([9], [7], 1.0)]
        before, norm = (
            learner.log_probs(turns),
            learner.learn(turns, 1e-3, updates=8)["gradient_norm"],
        )
        gains.append((learner.log_probs(turns) - before)[0])
        assert (norm == 0) == (clip < 1)
    assert math.log(1.05) < gains[0] < gains[1]


@pytest.mark.slow
def test_lora_learns_and_merges_into_a_plain_model(tiny, tmp_path):
    learner, start = learner_of(tiny, rank=2, remat=True), load_decoder(tiny)
    before = learner.log_probs(TURNS)
    np.testing.assert_allclose(before, plain_log_probs(start, TURNS), atol=1e-4)
    figures = [learner.learn(TURNS, 0.01) for _ in range(5)]
    assert figures[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert figures[-1]["kl"] > 0.01
    assert np.sign(learner.log_probs(TURNS) - before).tolist() == [1, -1, -1]

    write_model(tmp_path / "merged", learner.decoder().weights(), documents_of(str(tiny), {}))
    merged = load_decoder(tmp_path / "merged")
    np.testing.assert_allclose(plain_log_probs(merged, TURNS), learner.log_probs(TURNS), atol=1e-4)
    for name, array in start.weights().items():
        assert (merged.weights()[name] != array).any() == name.endswith("_proj.weight")


@pytest.mark.slow
@pytest.mark.guards
def test_an_update_moves_nothing_between_the_host_and_the_devices(tiny, monkeypatch):
    learner, reads, get = learner_of(tiny), [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: reads.append(x) or get(x))
    with jax.transfer_guard("disallow"):  # which lets only device_put and device_get through
        assert learner.learn(TURNS, 1e-3, updates=3)["gradient_norm"] > 0
    assert len(reads) == 1
