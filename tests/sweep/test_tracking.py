import json
import socket
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
from support import rows_of
from wandb_files import records, values

from dpjax.sweep.report import track_sweep
from dpjax.sweep.wandb import is_address


@pytest.mark.slow
@pytest.mark.guards
def test_each_sweep_is_one_offline_run_that_connects_nowhere(toy, monkeypatch, figures):
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in ("WANDB_BASE_URL", "HTTPS_PROXY", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        toy("N=50,100", wandb="offline")
        toy("N=20", wandb="offline", out="second")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()

    (first,), (second,) = (
        Path(out).glob("wandb/offline-run-*/*.wandb") for out in ("out", "second")
    )
    assert first.name != second.name
    found = list(records(first))
    config = values(next(record.run.config.update for record in found if record.HasField("run")))
    assert (config["experiment"], config["N"]) == ("toy", [50, 100])
    *points, media = [values(record.history.item) for record in found if record.HasField("history")]
    means = rows_of("out").groupby("N").error.mean().to_dict()
    assert {point["N"]: point["error"] for point in points} == pytest.approx(means)
    assert {key.split(".")[0] for key in media} >= {
        "figures/error_against_N",
        "tables/points",
        "tables/Rows",
    }
    assert any(record.HasField("exit") for record in found)


@pytest.mark.parametrize(
    "words",
    [("shift=secret-file.txt", "label=secret-a,secret-b"), ("label=/secret/a,http://secret/v1",)],
)
@pytest.mark.slow
@pytest.mark.guards
def test_it_never_gets_a_users_data_or_an_address(toy, words, figures):
    Path("secret-file.txt").write_text("10")
    toy(*words, wandb="offline")
    files = [path for path in Path("out/wandb").glob("offline-run-*/**/*") if path.is_file()]
    sent = [path for path in files if "logs" not in path.parts]
    assert any(path.suffix == ".wandb" for path in sent)
    assert not [path for path in sent if b"secret" in path.read_bytes() or path.suffix == ".png"]


def test_a_hubs_name_is_no_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    assert not any(map(is_address, ["Qwen/Qwen2.5-7B", "sketch", None, 3]))
    assert all(map(is_address, ["mine/model", "./a", "~/a", "a/b/c", "lab.org/v1", r"C:\a"]))


@pytest.mark.slow
@pytest.mark.guards
def test_a_sweep_is_logged_once_even_after_live_curves(toy):
    toy()
    Path("out/wandb").mkdir()
    for _ in range(2):
        toy(wandb="offline")
        assert len(list(Path("out/wandb").glob("offline-run-*"))) == 1


def test_a_model_on_a_server_may_be_a_path_there():
    points = pd.DataFrame([{"server": "http://lab/v1", "model": "models/secret.gguf", "N": 3}])
    keys = {"server": "str", "model": "str", "N": "int"}
    results = Mock(keys=keys, points=points, has_inputs=False, axes=[], manifest={"experiment": ""})
    tracked = track_sweep(Mock(results=results, plots=[], items=[]), [0])
    assert tracked.config == {"experiment": "", "N": 3}
    assert list(tracked.tables["points"]) == ["N"]


@pytest.mark.slow
@pytest.mark.guards
def test_its_failure_loses_nothing(toy):
    outcome = toy("wandb.project=no/slash", wandb="offline")
    assert outcome.status == 0
    assert "W&B failed" in outcome.err
    assert "no/slash" in outcome.err
    assert len(rows_of("out")) == 8


@pytest.mark.slow
@pytest.mark.guards
def test_under_an_agent_a_run_has_its_own_point_and_carries_its_tables(toy, monkeypatch):
    toy("N=10,20")
    given = {"RUN_ID": "agents", "SWEEP_ID": "sweep", "PROJECT": "theirs", "NAME": "ten"}
    for name, value in given.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert "wandb.mode=online" in toy("--N=10", "wandb.entity=null", wandb="offline").err
    (path,) = Path("out").glob("wandb/offline-run-*/*.wandb")
    found = list(records(path))
    run = next(record.run for record in found if record.HasField("run"))
    assert (run.run_id, run.project, run.display_name, run.entity) == (
        "agents",
        "theirs",
        "ten",
        "",
    )
    assert values(run.config.update)["N"] == 10
    point, media = [values(record.history.item) for record in found if record.HasField("history")]
    assert point["error"] == pytest.approx(rows_of("out").query("N == 10").error.mean())
    assert not any(record.HasField("artifact") for record in found)
    table = path.parent / "files" / media["tables/points.path"]
    assert not table.is_symlink()
    assert len(json.loads(table.read_bytes())["data"]) == 1
