"""Every kernel lowers for CUDA and TPU, with no host callback and no float64. None is run there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from small import SMALL, methods_of, write_inputs
from tiny import write_encoder

from dpjax import noisyhead
from dpjax.audit.methods import hardest
from dpjax.experiments import audits
from dpjax.experiments.memory import vae
from dpjax.lm.decoder import load_decoder, reply_log_probs
from dpjax.lm.encoder import load_encoder
from dpjax.lm.generate import Generation
from dpjax.privacy import seeded_key
from dpjax.sweep.batches import freeze, stages
from dpjax.sweep.grid import read_request
from dpjax.sweep.jobs import data_arguments
from dpjax.sweep.points import prepare_points

# These factorise one small matrix: with LAPACK on a CPU, and elsewhere with the device's solver.
FACTORISE = [f"noisyhead.{x}" for x in ("ridge", "shrunk", "mixed", "pooled")]


def assert_lowers(function, *arguments):
    """`jax.export` refuses a callback, and tracing refuses any other read by the host."""
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments)
    text = exported.mlir_module()
    assert "f64" not in text, "float64"
    return text


def assert_portable(function, *arguments, factorises=False):
    """LAPACK is sought in the CPU's code, since JAX puts it in no other platform's."""
    assert_lowers(function, *arguments)
    on_cpu = jax.export.export(jax.jit(function), platforms=["cpu"])(*arguments).mlir_module()
    assert ("@lapack_" in on_cpu) == factorises, "LAPACK"


@pytest.mark.slow
@pytest.mark.parametrize("name", audits.NAMES)
def test_a_mechanism(name):
    family, _, method = name.partition(".")
    mechanism, data, *_ = next(iter(hardest(audits.FAMILIES[family], method, 1, 1e-5).values()))
    assert_portable(
        lambda key, data: jax.tree.leaves(mechanism(key, data)),
        seeded_key(0),
        data,
        factorises=name in FACTORISE,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SMALL if not name.startswith("text")])
def test_an_experiments_trials(dpjax, name):
    """Those of `rates` and `utility` with every method of the family, the rest with their own."""
    write_inputs()
    words = [f"experiment={name}", *SMALL[name].split(), "epsilon=2"]
    experiment = read_request(words, None).experiment
    if not experiment.jit:
        pytest.skip("it calls mechanisms from plain Python")
    if name.endswith(("rates", "utility")):
        words.append(f"method={','.join(methods_of(experiment))}")
    configs = {config.method: config for config in read_request(words, None).configs()}
    points, failures = prepare_points(experiment, configs.values(), "")
    assert (len(points), failures) == (len(configs), [])
    data, trial = stages(experiment)
    for point in points:
        assert_lowers(
            lambda key, inputs, args: trial(key, data(key, None, inputs), args),
            seeded_key(0),
            data_arguments(experiment, point),
            freeze(point.setup.args),
        )


@pytest.mark.slow
def test_training_a_flax_model():
    class Model(nnx.Linear):
        def __call__(self, x, y, query, mask):
            return jnp.mean(y * (super().__call__(x) @ query), where=mask)

    problem = noisyhead.Problem(N=64, L=4, D=2, epsilon=1, delta=1e-5)
    mechanism = noisyhead.train(problem, Model(2, 2, rngs=nnx.Rngs(0)), T=3, batch_size=8)
    prompts = noisyhead.sample_prompts(seeded_key(0), N=64, L=4, D=2)
    assert_portable(lambda *inputs: mechanism(*inputs).params, seeded_key(1), prompts)


@pytest.mark.slow
def test_training_the_vae():
    graph, start = nnx.split(vae.VAE(nnx.Rngs(0)))
    images = np.zeros((2 * vae._BATCH, 784), np.float32)
    assert_portable(lambda x: jax.tree.leaves(vae._train(graph, start, x, epochs=1)), images)


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_the_encoder(tmp_path, kind):
    encoder, tokens = load_encoder(write_encoder(tmp_path, kind)), np.zeros((2, 5), np.int32)
    assert_portable(lambda t: encoder(t, t == 0), tokens)


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize("precision", [None, "highest"])
def test_decoding_stays_on_the_device_at_the_precision_that_jax_is_set_to(tiny, precision):
    decoder = load_decoder(tiny)
    with jax.default_matmul_precision(precision):
        text = assert_lowers(
            lambda *inputs: list(Generation(decoder, [[1, 2]], 3).draws(*inputs)),
            *(seeded_key(0), 0, 1.0, 0.9),
        )
    products = [line for line in text.splitlines() if "dot_general" in line and "tensor<" in line]
    assert {"HIGHEST" in line for line in products} == {precision == "highest"}
    assert not any("bf16" in line for line in products)


def test_the_decoder(tiny):
    decoder, tokens = load_decoder(tiny), np.zeros((2, 5), np.int32)
    assert_portable(lambda t: reply_log_probs(decoder, t, t[:, 0] + 3, t, remat=True), tokens)


def test_the_check_notices_a_callback_and_float64():
    with pytest.raises(NotImplementedError, match="callback"):
        assert_portable(lambda x: jax.pure_callback(np.sin, x, x), jnp.ones(2))
    with jax.enable_x64(True), pytest.raises(AssertionError, match="float64"):
        assert_portable(lambda x: jnp.cumsum(x, dtype=jnp.float64), jnp.ones(2, jnp.float32))


def test_the_check_notices_lapack():
    with pytest.raises(AssertionError, match="LAPACK"):
        assert_portable(jnp.linalg.cholesky, jnp.eye(2))
    with pytest.raises(NotImplementedError, match="schur"):  # which only LAPACK has
        assert_portable(jax.scipy.linalg.schur, jnp.eye(2), factorises=True)
