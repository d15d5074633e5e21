"""LoRA on SmolLM2 itself."""

import resource

import numpy as np
import pytest

from dpjax import lm, text
from dpjax.privacy import seeded_key
from dpjax.text.readers import Style
from dpjax.text.training.grpo import Actor, Episode, Recipe, collect
from dpjax.text.training.learner import Learner, Objective

pytestmark = pytest.mark.slow


def test_a_step_raises_the_likelihood_of_the_better_rollouts(smol):
    model, tokens = lm.Local(), smol.encode("The key to the shed is under the blue pot.")
    style = Style(
        update="{chunk}\n{question}",
        answer="{memory}\n{question}",
        memory_tokens=7,
        answer_tokens=7,
    )
    objective = Objective(prompt_tokens=52, reply_tokens=7, micro_batch=2, remat=True)
    learner = Learner(model.decoder, objective, 8, np.random.default_rng(0))
    release = text.sanitize(seeded_key(0), tokens, smol, epsilon=7)
    episode = Episode("Where is the key?", [["under the blue pot"]], tokens, release)
    recipe = Recipe(group=3, reward="f1", lam=0.25, lr=1e-4, updates=1)
    turns, figures = collect(seeded_key(1), Actor(model, style, learner, 4), [episode], recipe)
    advantage, before = np.array([turn.advantage for turn in turns]), learner.log_probs(turns)
    learner.learn(turns, recipe.lr)
    change = learner.log_probs(turns) - before
    assert not figures["cut"]
    assert change[advantage > 0].sum() > 0 > change[advantage < 0].sum()
    assert 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 12e9
