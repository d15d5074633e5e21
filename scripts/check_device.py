"""Check every method's results on an accelerator against the CPU's, and time both.

    python scripts/check_device.py [--out FILE] [FAMILY ...]

It needs no network, and dpjax need not be installed. Both devices get the same data and seeded key,
so their results differ by rounding alone. A fresh key's noise cannot be repeated, so there the
device's result must be as far from the noiseless one as seeded results are.

Without an accelerator it says so, and compares two CPU
devices. It exits with 1 if a result differs, a method fails, or time runs out.
"""

import argparse
import collections
import contextlib
import functools
import json
import math
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))  # for its tiny models

import jax
import numpy as np
from tiny import write_encoder, write_model

from dpjax import attention, memory, noisyhead, text
from dpjax.privacy import fresh_key, seeded_key

TOLERANCE = 5e-5  # of the largest value; products in TF32 are off by ten times that
TOKENS_TOLERANCE = 2e-3  # the share of tokens that may differ
NOISE_RATIO = 10  # how much more or less than a seeded key's noise a fresh key's may move a result
EPSILON = 8.0
KEYS = ("seeded", "none", "fresh")  # "none" adds no noise, which would hide a wrong sum
DELTA = 1e-5
SECONDS = 420  # after which no case is started

Call = Callable[[jax.Array], jax.Array]  # from a key to a result


def noisyhead_call(method: str, epsilon: float) -> Call:
    rng, (N, L, D) = np.random.default_rng(0), (4000, 32, 8)
    x = rng.normal(size=(N, L + 1, D)) / math.sqrt(D)
    y = np.einsum("nld,nd->nl", x, 0.5 + rng.normal(size=(N, D)))  # `pooled` needs a shared slope
    prompts = noisyhead.Prompts(*floats(x[:, :L], y[:, :L], x[:, L], y[:, L]))
    options: dict[str, Any] = {"epsilon": epsilon, "delta": DELTA, "method": method}
    if method == "transformer":  # a network's long training magnifies any rounding
        options["T"] = 10

    def call(key: jax.Array) -> jax.Array:
        head = noisyhead.fit(key, prompts, **options)
        return noisyhead.predict(head, prompts)

    return call


def attention_call(method: str, epsilon: float) -> Call:
    rng, (M, N, D) = np.random.default_rng(0), (64, 4096, 3)
    keys = rng.uniform(size=(N, D))
    Q, K, V = floats(rng.uniform(size=(M, D)), keys, 2 * keys - 1)  # so that the weights matter
    public: dict[str, Any] = {"epsilon": epsilon, "delta": DELTA}
    if method == "per_query":  # it answers given queries, and has no release
        built = attention.mechanism(method, D=D, Dv=D, max_queries=M, **public)
        return lambda key: built(key, (Q, K, V))
    if method == "causal":  # it has a query for each row
        Q = K
    if method in ("tree", "published"):  # few cells, so that rounding moves no query to the next
        public["cells"] = 16
    if method in ("slots", "centroids"):  # labels, since other values end in a choice among fits
        K, V, public["labels"] = V, jax.nn.one_hot(keys.argmax(1), D), range(D)
    if method == "slots":  # over all its steps, a last bit of the clip moves the answers by 7e-5
        public["steps"] = 3
    return lambda key: attention.attend(attention.release(key, K, V, method=method, **public), Q)


def memory_call(method: str, epsilon: float) -> Call:
    """Tight clusters, far apart, so that rounding moves no memory across the edge of a gate."""
    rng, (M, N, D) = np.random.default_rng(0), (4, 20_000, 8)
    centres = 3 * np.eye(M, D)
    bank, queries = floats(
        centres[np.arange(N) % M] + rng.uniform(-0.05, 0.05, (N, D)), centres + 0.1
    )
    options: dict[str, Any] = {"epsilon": epsilon, "delta": DELTA, "method": method, "r": 1.0}
    return lambda key: memory.retrieve(key, bank, queries, **options).answers - queries


def text_call(method: str, epsilon: float) -> Call:
    rng, (size, width) = np.random.default_rng(0), (2048, 32)
    table = rng.normal(size=(size, width)) / 4  # so that some tokens are kept, and some not
    tokens = jax.numpy.asarray(rng.integers(size, size=4096), "int32")
    built = text.mechanism(method, embeddings=table, epsilon=epsilon)
    return lambda key: built(key, tokens)


def lm_call(method: str, _: float) -> Call:
    """Tiny random models, with float32 products: the decoder's default would round by more."""
    from dpjax.lm.decoder import load_decoder  # only this family needs the tokenizers package
    from dpjax.lm.encoder import load_encoder
    from dpjax.lm.generate import Generation

    tokens = np.random.default_rng(0).integers(64, size=(4, 100), dtype=np.int32)
    with tempfile.TemporaryDirectory() as folder:
        if method == "encoder":
            encoder = load_encoder(write_encoder(Path(folder)))
        else:
            decoder = load_decoder(write_model(Path(folder)))

    @jax.default_matmul_precision("highest")
    def call(key: jax.Array) -> jax.Array:
        if method == "encoder":
            return encoder(tokens, np.ones(tokens.shape, bool))
        return Generation(decoder, tokens, 1).logits()

    return call


FAMILIES = {
    "noisyhead": (noisyhead.FAMILY.methods, noisyhead_call),
    "attention": (attention.FAMILY.methods, attention_call),
    "memory": (memory.FAMILY.methods, memory_call),
    "text": (text.FAMILY.methods, text_call),
    "lm": (("decoder", "encoder"), lm_call),
}


def floats(*arrays: np.ndarray) -> list[jax.Array]:
    return [jax.numpy.asarray(array, "float32") for array in arrays]


def measure(
    device: jax.Device, call: Callable[[], Call], new_key: Callable[[], jax.Array]
) -> tuple[np.ndarray, dict[str, float]]:
    """Return the result, and the seconds of the first call, which compiles, and of the best."""
    with jax.default_device(device):
        prepared, seconds = call(), []
        for _ in range(3):
            key, start = new_key(), time.perf_counter()
            result = jax.block_until_ready(prepared(key))
            seconds.append(time.perf_counter() - start)
    if result.devices() != {device}:
        raise RuntimeError(f"it was computed on {result.devices()}, and not on {device}")
    return np.asarray(result), {"first": seconds[0], "best": min(seconds[1:])}


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    """Return the gap as a share of the largest value, or of the tokens; a NaN makes it infinite."""
    if found.shape != expected.shape or not np.isfinite([found, expected]).all():
        return math.inf
    if expected.dtype.kind in "iu":
        return float(np.mean(found != expected))
    return float(np.abs(found - expected).max()) / max(float(np.abs(expected).max()), 1e-30)


def check(
    prepare: Callable[[float], Call],
    keys: str,
    devices: tuple[jax.Device, jax.Device],
    on_cpu: dict[str, np.ndarray],
) -> dict[str, Any]:
    """Return one case's row. `on_cpu` keeps the method's earlier results, by their kind of key."""
    call = functools.partial(prepare, math.inf if keys == "none" else EPSILON)
    seconds = {}
    try:
        if keys == "fresh":
            found, seconds["device"] = measure(devices[1], call, fresh_key)
            gap, usual = (difference(x, on_cpu["none"]) for x in (found, on_cpu["seeded"]))
            agrees = usual / NOISE_RATIO - TOLERANCE <= gap <= usual * NOISE_RATIO + TOLERANCE
        else:
            on_cpu[keys], seconds["cpu"] = measure(devices[0], call, lambda: seeded_key(0))
            found, seconds["device"] = measure(devices[1], call, lambda: seeded_key(0))
            gap = difference(found, on_cpu[keys])
            agrees = gap <= (TOKENS_TOLERANCE if found.dtype.kind in "iu" else TOLERANCE)
    except Exception as error:  # the other cases are still worth having
        traceback.print_exc()
        return {"status": "error", "error": f"{type(error).__name__}: {error}"}
    return {
        "status": "ok" if agrees else "mismatch",
        "difference": gap if math.isfinite(gap) else None,
        "seconds": seconds,
    }


def choose_devices() -> tuple[jax.Device, jax.Device]:
    """Return the CPU, and the accelerator or else another CPU device."""
    if (named := os.environ.get("JAX_PLATFORMS")) and "cpu" not in named.split(","):
        jax.config.update("jax_platforms", f"{named},cpu")
    if not os.environ.get("JAX_NUM_CPU_DEVICES"):
        with contextlib.suppress(RuntimeError):  # JAX has started, and keeps its devices
            jax.config.update("jax_num_cpu_devices", 2)
    return jax.local_devices(backend="cpu")[0], jax.local_devices()[-1]


def describe(row: dict[str, Any]) -> str:
    line = f"{row['family'] + '.' + row['method']:22} {row['keys']:7} {row['status']:9}"
    if "seconds" not in row:
        return line
    gap = math.inf if row["difference"] is None else row["difference"]
    times = (f"{name} {1000 * each['best']:8.1f} ms" for name, each in row["seconds"].items())
    return f"{line} differs by {gap:7.1e}   {'   '.join(times)}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="by default all, and lm")
    parser.add_argument("--out", type=Path, default=Path("runs/check_device.json"))
    args, start = parser.parse_args(argv), time.monotonic()
    if unknown := set(args.families) - set(FAMILIES):
        parser.error(f"unknown family {min(unknown)!r}; choose from {', '.join(FAMILIES)}")
    cpu, device = choose_devices()
    accelerator = None if device.platform == "cpu" else device.device_kind
    subject = accelerator or "JAX sees no accelerator, so none is checked. The CPU against itself"
    print(f"{subject}, with jax {jax.__version__}", flush=True)

    # Each family's default comes first, in case time runs out.
    methods = sorted(
        (rank, family, method)
        for family in set(args.families or FAMILIES)
        for rank, method in enumerate(FAMILIES[family][0])
    )
    rows: list[dict[str, Any]] = [
        {"family": family, "method": method, "keys": keys, "status": "not run"}
        for _, family, method in methods
        for keys in (["none"] if family == "lm" else KEYS)
    ]
    on_cpu: dict[tuple[str, str], dict[str, np.ndarray]] = collections.defaultdict(dict)
    versions = {"python": platform.python_version(), "jax": jax.__version__}
    report = {"accelerator": accelerator, **versions, "tolerance": TOLERANCE, "cases": rows}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for row in rows:
        if time.monotonic() - start < SECONDS:
            prepare = functools.partial(FAMILIES[row["family"]][1], row["method"])
            row |= check(prepare, row["keys"], (cpu, device), on_cpu[row["family"], row["method"]])
        print(describe(row), flush=True)
        args.out.write_text(json.dumps(report, indent=1))  # each time, in case a driver crashes

    agreed, seconds = sum(row["status"] == "ok" for row in rows), time.monotonic() - start
    print(f"{subject}: {agreed} of {len(rows)} cases agree, in {seconds:.0f} s. See {args.out}")
    return int(agreed < len(rows))


if __name__ == "__main__":
    sys.exit(main())
