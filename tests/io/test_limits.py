"""What is too large, or of the wrong kind, gets one clear refusal."""

import io
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_refused

from dpjax import InputError, attention, lm, memory, noisyhead, privacy, sweep, text

CASES = Path(__file__).parent / "cases"
BANK = [f"{key}={CASES / 'bank_clean.npy'}" for key in ("data", "queries")]
TABLE = [f"data={CASES / 'table_clean.csv'}", "task=patient", "target=pressure"]
ALIASED = (
    "{a0: &a0 [1, 1], " + ", ".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]" for i in range(40)) + "}"
)
ONE = ["epsilon=1", "delta=1e-5", "out=x"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (
            ["release", "noisyhead", *TABLE, "method=noisyhead", "T=1e9", *ONE],
            "T may be up to 1,000,000",
        ),
        (["release", "noisyhead", *TABLE, "bounds=" + "[" * 5000, *ONE], "nested too deeply"),
        (["run", "experiment=memory_file", *BANK, "T=1e9"], "T may be up to 10,000"),
        (["run", "experiment=attention_rates", "N=1e12"], "N may be up to"),
        (["run", "experiment=noisyhead_low_dim", "D=1e6"], "D may be up to 4,096"),
        (["tune", "experiment=noisyhead_low_dim", "--candidates", str(10**12)], "up to 10,000"),
        (["run", "experiment=noisyhead_low_dim", "N=range(9,9999)", "trials=1e9"], "could hold"),
        (
            ["run", "experiment=noisyhead_low_dim", "N=" + "[" * 900 + "]" * 900],
            "nested too deeply",
        ),
        (["release", "noisyhead", *TABLE, f"bounds={ALIASED}", *ONE], "with its aliases"),
        (["release", "noisyhead", *TABLE, "bounds={a: &a [*a]}", *ONE], "with its aliases"),
        (["release", "noisyhead", "data=/dev/zero", *TABLE[1:], *ONE], "/dev/zero"),
        (["sanitize", "/dev/zero"], "is a device"),
        (["run", "experiment=text_niah", "L=1e12"], "L may be up to"),
    ],
    ids=range(13),
)
def test_limits(dpjax, words, cause):
    assert_refused(dpjax(*words), cause)


@pytest.mark.parametrize(
    ("grid", "cause"),
    [(ALIASED, "with its aliases"), ("[" * 5000 + "]" * 5000, "too deeply")],
    ids=range(2),
)
def test_an_experiments_yaml(dpjax, grid, cause):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/big.yaml").write_text(f"module: big\ngrid: {grid}\n")
    assert_refused(dpjax("run", "--config-dir", "mine", "experiment=big"), cause)
    assert "(not valid YAML)" in dpjax("list", "--config-dir", "mine").out


@pytest.mark.parametrize("line", ["{}\n", "[{}]\n", '{{"embedding": [{}]}}\n'])
def test_a_table_that_is_too_wide(dpjax, line):
    Path("wide").write_text(line.format(",".join(["0.5"] * 70_000)) * 3)
    assert_refused(dpjax("release", "memory", "data=wide", BANK[1], "r=1", *ONE), "70,000 columns")


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v works only on Linux")
def test_reading_obeys_ulimit():
    script = (
        "import sys; from dpjax.io.content import read_bytes\n"
        "assert read_bytes(sys.argv[1]).count(b',') == 4\n"
        "read_bytes('/dev/stdin')"
    )
    command = 'ulimit -v 1000000; yes | "$0" -c "$1" "$2"'
    words = ["sh", "-c", command, sys.executable, script, CASES / "tiny.csv.gz"]
    said = subprocess.run(words, capture_output=True, text=True, check=False).stderr
    assert "InputError: /dev/stdin holds over 0.2 GiB" in said


KEY, ROWS, BUDGET = privacy.seeded_key(0), np.ones((4, 2)) / 2, {"epsilon": 1, "delta": 1e-5}
TAKE_A_PATH = {
    "load": noisyhead.load,
    "save": lambda path: privacy.save(path, attention.release(KEY, ROWS, ROWS, **BUDGET)),
    "table": lambda path: noisyhead.fit_table(KEY, path, task="a", target="b", **BUDGET),
    "store": memory.Store,
    "model": lambda path: lm.embed(["a"], path),
    "vocabulary": text.load_vocabulary,
    "terms": lambda path: text.protect(KEY, "a", terms=path),
    "results": sweep.load,
    "out": lambda path: sweep.run(lambda key: 1.0, out=path),
}
TAKE_OUR_OBJECT = {
    "predict_table": lambda head: noisyhead.predict_table(head, {"a": [1]}),
    "range_query": lambda release: attention.range_query(release, 0, 1),
    "distance_query": lambda release: attention.distance_query(release, ROWS),
    "leaks": lambda release: text.leaks(release, "a"),
    "restore": lambda release: text.restore("a", release, "a"),
    "sanitize": lambda vocabulary: text.sanitize(KEY, "a", vocabulary, epsilon=1),
    "compose": privacy.compose,
}
TAKE_A_SCALE = {
    "clip_norm": lambda bound: privacy.clip_norm(ROWS, bound),
    "clip_value": lambda bound: privacy.clip_value(ROWS, [1, bound]),
    "gaussian": lambda std: privacy.add_gaussian_noise(KEY, ROWS, std),
    "laplace": lambda scale: privacy.add_laplace_noise(KEY, ROWS, scale),
    "attention": lambda scale: attention.mechanism(D=2, Dv=2, scale=scale, **BUDGET),
}


@pytest.mark.parametrize("name", TAKE_A_PATH | TAKE_OUR_OBJECT | TAKE_A_SCALE)
def test_a_wrong_argument_from_python(name):
    for calls, values in [
        (TAKE_A_PATH, [3, b"file", io.BytesIO()]),
        (TAKE_OUR_OBJECT, ["file.safetensors", ROWS]),
        (TAKE_A_SCALE, [-1.0, math.nan]),
    ]:
        for value in values if name in calls else ():
            with pytest.raises(InputError):
                calls[name](value)
