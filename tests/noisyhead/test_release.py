import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support import assert_refused, visits

from dpjax import InputError, noisyhead
from dpjax.privacy import seeded_key

STORED = Path(__file__).parents[1] / "stored" / "noisyhead-1.safetensors"


@pytest.fixture
def release(dpjax):
    visits().to_csv("v.csv", index=False)
    usual = {"data": "v.csv", "task": "Patient", "target": "pressure", "epsilon": 1, "delta": 1e-6}

    def run(**changes):
        given = usual | {"out": "head.safetensors"} | changes
        return dpjax(
            "release", "noisyhead", *(f"{k}={v}" for k, v in given.items() if v is not None)
        )

    return run


@pytest.mark.slow
@pytest.mark.guards
def test_a_release_holds_the_head_and_its_guarantee_alone(release):
    outcome = release(bounds="{age: [0, 100]}")
    assert outcome.status == 0
    assert "(epsilon=1, delta=1e-06)-DP per task" in outcome.out
    with safetensors.safe_open("head.safetensors", "numpy") as file:
        assert file.keys() == ["gamma", "sizes", "slope"]
        header = json.loads(file.metadata()["dpjax"])
    assert set(header) == {"format", "family", "guarantee", "noise", "public"}
    columns = {"task": "patient", "target": "pressure", "features": ["age", "dose"]}
    assert header["public"] == {
        "columns": columns | {"bounds": [[0, 100], None, None], "unscaled": True},
        "model": {"format": 1, "kind": "mixed"},
    }
    head = noisyhead.load("head.safetensors")
    assert np.isfinite(noisyhead.predict_table(head, "v.csv")).all()

    for out in "ab":
        release(method="noisyhead", T=2, out=out)
    assert not np.allclose(noisyhead.load("a").gamma, noisyhead.load("b").gamma)


def test_a_release_is_never_overwritten(release):
    Path("head.safetensors").write_text("precious")
    assert_refused(release(), "exists")
    with pytest.raises(InputError, match="exists"):
        noisyhead.save("head.safetensors", noisyhead.load(STORED))
    assert Path("head.safetensors").read_text() == "precious"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "no seed"),
        ({"epsilon": "inf"}, "no guarantee"),
        ({"epsilon": "1,2"}, "one draw"),
        ({"epsilon": None}, "missing epsilon"),
        ({"method": "ridge"}, "no guarantee"),
        ({"target": "presure"}, "did you mean 'pressure'"),
        ({"data": "absent.csv"}, "absent.csv"),
        ({"out": "v.csv/head"}, "not a writable folder"),
    ],
)
def test_refusals(release, changes, cause):
    assert_refused(release(**changes), cause)
    assert not Path("head.safetensors").exists()


def test_a_method_that_overspends_is_not_saved(release):
    outcome = release(method="published", L=9, T=1, epsilon=50)
    assert outcome.status == 2
    assert "gives only" in outcome.err
    assert not Path("head.safetensors").exists()


def test_saving_keeps_everything_and_needs_a_guarantee(strong_key, tmp_path):
    prompts = noisyhead.sample_prompts(seeded_key(0), 200, 8, 3)
    head = noisyhead.fit(strong_key(), prompts, method="scalar", epsilon=1, delta=1e-5)
    noisyhead.save(tmp_path / "head", head)
    loaded = noisyhead.load(tmp_path / "head")
    assert loaded.guarantee == head.guarantee
    np.testing.assert_array_equal(loaded.gamma, head.gamma)
    with pytest.raises(InputError, match="no privacy guarantee"):
        noisyhead.save(tmp_path / "ridge", noisyhead.Head(head.gamma))


def test_format_1_opens():
    head = noisyhead.load(STORED)
    assert str(head.guarantee) == "(epsilon=1, delta=1e-06)-DP per task, replace-one"
    table = {"patient": [1] * 3, "age": [40, 60, 60], "dose": [0] * 3, "pressure": [100, 120, None]}
    # Age's unit is 25 and the pressure's 10, so the query and the context are both 0.4.
    expected = 110 + 10 * 0.4 * head.gamma[0, 0] * 0.4
    assert noisyhead.predict_table(head, table)[2] == pytest.approx(expected)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "cut").write_bytes(STORED.read_bytes()[:-4])
    safetensors.numpy.save_file({}, tmp_path / "newer", {"dpjax": '{"format": 99}'})
    for name, message in (("cut", "damaged"), ("newer", "upgrade"), ("absent", "cannot read")):
        with pytest.raises(InputError, match=message):
            noisyhead.load(tmp_path / name)
