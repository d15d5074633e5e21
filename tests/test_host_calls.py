"""Where each method's compiled code calls the host, with a fresh key.

An accelerator waits at each such call, and the compile cache keeps no program that has one.
"""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from support import visits

from dpjax import noisyhead
from dpjax.audit.methods import hardest
from dpjax.experiments import audits
from dpjax.privacy import secure_keys

NEVER, ONCE, EACH_STEP = "never", "outside its loops", "in a loop"

_ATTENTION = "per_query causal tree published centroids range_tree range_matrix distance"
CALLERS = {
    **{f"attention.{method}": ONCE for method in _ATTENTION.split()},
    **{f"generation.{method}": ONCE for method in ("vote", "dp_rag", "invisible_ink")},
    "attention.slots": EACH_STEP,  # once for up to 64 steps, and in each round of clustering
    # In BRACE's walk the noise's scale may depend on the step's own gate.
    **{f"memory.{method}": EACH_STEP for method in ("brace", "published", "global", "naive")},
}


def host_calls(jaxpr, is_compiled=False, is_looped=False):
    """Yield the place of each call under a jit. A fresh key's own operations are calls too."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        draws = name in ("random_bits", "random_split", "random_fold_in")
        draws = draws and equation.invars[0].aval.dtype == secure_keys.key_dtype()
        if is_compiled and (draws or name.endswith("callback")):
            yield EACH_STEP if is_looped else ONCE
        loops = is_looped or (is_compiled and name in ("while", "scan"))
        for inner in jaxprs_in_params(equation.params):
            yield from host_calls(inner, is_compiled or name == "jit", loops)


@pytest.mark.parametrize("name", audits.NAMES)
def test_a_method_calls_the_host_only_where_it_is_known_to(name, strong_key):
    family, _, method = name.partition(".")
    mechanism, data, *_ = next(iter(hardest(audits.FAMILIES[family], method, 1, 1e-5).values()))
    places = set(host_calls(jax.make_jaxpr(mechanism.kernel)(strong_key(), data).jaxpr))
    worst = EACH_STEP if EACH_STEP in places else ONCE if places else NEVER
    assert worst == CALLERS.get(name, NEVER)


def test_under_the_users_jit_the_host_draws_for_64_steps_at_once(strong_key, monkeypatch):
    calls, call = [], secure_keys._in_words

    def counted(*arguments, **static):
        calls.append(arguments[0].__name__)
        return call(*arguments, **static)

    monkeypatch.setattr(secure_keys, "_in_words", counted)
    built = noisyhead.mechanism("noisyhead", N=50, L=3, D=2, T=130, epsilon=1, delta=1e-5)
    key, prompts = strong_key(), noisyhead.sample_prompts(jax.random.key(0), 50, 3, 2)
    eager = built(key, prompts)
    assert (calls, eager.noise) == ([], "exact")
    monkeypatch.setattr(secure_keys, "_claims", {})  # jit may round apart, which counts as reuse
    np.testing.assert_allclose(jax.jit(built)(key, prompts).gamma, eager.gamma, atol=1e-4)
    assert calls.count("_noise") == 3
    assert len(calls) < 12


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["noisyhead", "data=visits.csv", "task=patient", "target=pressure"],
        ["noisyhead", "data=visits.csv", "task=patient", "target=pressure", "method=noisyhead"],
        ["memory", "data=bank.npz", "r=1"],
        ["attention", "data=context.npz", "method=sketch"],
    ],
)
def test_a_second_release_finds_its_programs_in_the_cache(words, tmp_path):
    visits().to_csv(tmp_path / "visits.csv", index=False)
    np.savez(tmp_path / "bank.npz", bank=np.full((4000, 2), 0.5), queries=np.zeros((1, 2)))
    np.savez(tmp_path / "context.npz", K=np.full((4000, 2), 0.5), V=np.zeros((4000, 1)))
    given = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    given |= {"XDG_CACHE_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}

    def misses(*more):
        command = [sys.executable, "-m", "dpjax", "release", *words, "delta=1e-6", *more]
        environment = given | {"JAX_EXPLAIN_CACHE_MISSES": "1"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        )
        return done.stderr.count("PERSISTENT COMPILATION CACHE MISS")

    assert misses("epsilon=1", "out=first") > 0
    assert misses("epsilon=1.1", "out=second") == 0
