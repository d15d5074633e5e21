"""Compile a case for an H100 with no device, and print what it would launch, as JSON.

    pip install --target FOLDER "jax-cuda12-plugin[with-cuda]==VERSION_OF_JAXLIB"
    DPJAX_CUDA_PLUGIN=FOLDER python tests/h100.py CASE

The counts are read from the optimised program, and are not times. To add a case, add it to `CASES`.
"""

import collections
import functools
import json
import os
import re
import sys

import jax
import numpy as np
import optax
from jax.experimental import topologies

from dpjax import attention, memory, noisyhead, privacy, text
from dpjax.lm import decoder, lanes

BUDGET = {"epsilon": 1, "delta": 1e-7}


def floats(*shapes):
    return tuple(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)


def retrieval(N, D, method="ratio", **options):
    built = memory.mechanism(method, N=N, D=D, M=100, r=1, **BUDGET, **options)
    return built, floats((N, D), (100, D))


def attending(method, N, D, Dv, **options):
    return attention.mechanism(method, D=D, Dv=Dv, **BUDGET, **options), floats((N, D), (N, Dv))


def in_context(method, N=16_000, L=126, D=5, **options):
    """`shrunk` calls cuSOLVER, which cannot be compiled without a device."""
    built = noisyhead.FAMILY.build(method, noisyhead.Problem(N=N, L=L, D=D, **BUDGET), **options)
    return built, jax.eval_shape(lambda: noisyhead.sample_prompts(privacy.seeded_key(0), N, L, D))


def perturbing(size=49_152, width=576):
    table = np.random.default_rng(0).standard_normal((size, width), np.float32)
    built = text.mechanism("exponential", embeddings=table, epsilon=7)
    return built, jax.ShapeDtypeStruct((4096,), np.int32)


def training(N=10_000):
    """The host waits twice in a step: for the sample's blocks, and for the noise."""

    def loss(weights, record):
        return (jax.nn.relu(record[0] @ weights[0]) @ weights[1] - record[1]) ** 2

    weights = np.zeros((784, 128), np.float32), np.zeros(128, np.float32)
    sizes = {"N": N, "steps": 50, "batch_size": 256, "clip": 1}
    return privacy.dpsgd(loss, weights, optax.adam(0.01), **sizes, **BUDGET), floats((N, 784), (N,))


def next_token(length=8192):
    """One layer's attention in SmolLM2-135M, after a prompt of 5,000 tokens."""

    def attend(key, data):
        *heads, keys, values, place = data
        return decoder.attend_cached(*heads, decoder.Cache(keys, values), place[0], place)

    heads, cache = [(1, 1, n, 64) for n in (9, 3, 3)], [(1, 3, length, 64)] * 2
    return attend, (*floats(*heads, *cache), jax.ShapeDtypeStruct((1,), np.int32))


def voting(size=64, blocks=9):
    """The same attention for the records that vote, each in its own lane."""

    def attend(key, data):
        *heads, keys, values, positions = data
        return lanes._attend(*heads, (keys, values), positions, None)

    heads = floats(*[(size, 8, n, 64) for n in (9, 3, 3)])
    cache = [jax.ShapeDtypeStruct((blocks, size, 3, 64, 64), np.uint16)] * 2  # bfloat16's bits
    return attend, (*heads, *cache, jax.ShapeDtypeStruct((size, 8), np.int32))


# Each has a function of nothing, which returns a function of (key, data) and the data's shapes,
# and then the most kernels that it may launch, and the most loops in which the host may wait. Each
# draw of noise is one such loop.
CASES = {
    "ratio_wide": (functools.partial(retrieval, 10**6, 384), 3000, 1),
    "ratio": (functools.partial(retrieval, 10**5, 64), 500, 1),
    "brace": (functools.partial(retrieval, 10**4, 2, "brace", kappa=1, per_query=True), 3000, 1),
    "slots": (functools.partial(attending, "slots", 10**5, 384, 77, keys=1, labels=True), 3000, 31),
    "sketch": (functools.partial(attending, "sketch", 2**20, 4, 4), 3000, 1),
    "noisyhead": (functools.partial(in_context, "noisyhead", T=100), 2100, 10),
    "exponential": (perturbing, 3000, 1),
    "dpsgd": (training, 5000, 100),
    "next_token": (next_token, 20, 0),
    "votes": (voting, 150, 0),
}

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


def compile_for_h100(function, data):
    target = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    device = jax.sharding.SingleDeviceSharding(target.devices[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device),
        (privacy.seeded_key(0), data),
    )
    return jax.jit(lambda key, data: function(key, data)).lower(*shapes).compile()


def count_launches(program):
    """Count kernels, and loops of unknown length, in which the host waits at every turn."""
    computations = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S)
    bodies = {"entry" if is_entry else name: body for is_entry, name, body in computations}

    def count(name):
        found = collections.Counter(kernels=0, waiting_loops=0)
        for line in bodies[name].splitlines():
            if re.search(r"[\]})] (fusion|custom-call|copy|copy-start|sort|fft)\(", line):
                found["kernels"] += 1
            elif kind := re.search(r"[\]})] (while|call|conditional)\(", line):
                turns = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
                found["waiting_loops"] += kind[1] == "while" and not turns
                inner = re.findall(r"(?:body|to_apply|_computations?)=(\{.*?\}|\S+)", line)
                for each in re.findall(r"%([\w.-]+)", " ".join(inner)):
                    for what, n in count(each).items():
                        found[what] += n * (int(turns[1]) if turns else 1)
        return found

    return count("entry")


if __name__ == "__main__":
    plugin = os.environ["DPJAX_CUDA_PLUGIN"]
    sys.path.append(plugin)
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={plugin}/nvidia/cuda_nvcc"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    compiled = compile_for_h100(*CASES[sys.argv[1]][0]())
    megabytes = compiled.memory_analysis().temp_size_in_bytes // 10**6
    print(json.dumps({**count_launches(compiled.as_text()), "megabytes": megabytes}))
