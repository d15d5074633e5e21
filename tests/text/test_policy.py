"""`text_policy` from the command to `dpjax ask`, and its rollouts against the plain reader."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from support import assert_refused, rows_of
from wandb_files import records, values

from dpjax import InputError, lm, text
from dpjax.experiments.text import pairs as text_pairs
from dpjax.experiments.text.policy import Config, experiment, task_of
from dpjax.lm.generate import generate
from dpjax.privacy import seeded_key
from dpjax.sweep.points import prepare_points
from dpjax.text.readers import Style, read_style
from dpjax.text.training import checkpoints
from dpjax.text.training.grpo import Actor, Reading, consistency, directions
from dpjax.text.training.learner import Learner, Objective

SMALL = ("run", "experiment=text_policy", "trials=1", "warm_start=30", "T=12", "examples=16")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["method=noisey"], "did you mean 'noisy'"),
        (["group=1"], "group must be"),
        (["lam=nan"], "lam must be"),
        (["reward=bleu"], "unknown reward"),
        (["L=25"], "must be even"),
        (["chunk=2000"], "window"),
        (["prompt_tokens=3"], "prompt_tokens"),
        (["embeddings=x"], "need a model"),
    ],
)
def test_bad_input(dpjax, words, cause):
    assert_refused(dpjax(*SMALL, *words), cause)


@pytest.mark.slow
def test_rollouts_read_as_the_reader_does(tiny):
    """Greedily, with documents of different lengths in one batch."""
    model = lm.Local(tiny)
    style = Style(
        update="{question}|{memory}|{chunk}", answer="{memory}?", memory_tokens=3, answer_tokens=3
    )

    class Greedy:
        name, config = "greedy", style.stored()

        def reply(self, prompt, max_tokens):
            options = {"temperature": 0, "stop": model.stop}
            (said,) = generate(
                seeded_key(0), model.decoder, [model.tokens(prompt)], max_tokens, **options
            )
            return model.tokenizer.decode(said).strip()

    objective = Objective(prompt_tokens=60, reply_tokens=3, micro_batch=2)
    actor = Actor(model, style, Learner(model.decoder, objective, 0, None), 4)
    readings = [
        Reading("q", ["ab", "cd", "{memory}"], 0),
        Reading("r", ["e"], 0),
        Reading("s", ["x" * 99], 0),
    ]
    *made, long = actor.read(seeded_key(1), readings, 1.0)
    reader = text.ModelReader(Greedy())
    for (question, chunks, *_), trajectory in zip(readings, made, strict=False):
        memories = [reader.start(question)]
        for chunk in chunks:
            memories.append(reader.update(question, memories[-1], chunk))
        assert trajectory.memories == memories[1:]
        assert trajectory.answer == reader.answer(question, memories[-1])
        assert (len(trajectory.turns), trajectory.cut) == (len(chunks) + 1, False)
    assert (long.cut, len(long.turns[0].prompt)) == (True, 60)


def test_consistency_falls_with_the_distance():
    words = ["Ann 410", "Anna 411", "Ann 120", "Ben 120", ""]
    same, *others = directions(text_pairs.vocabulary(), words)[:, None]
    found = [consistency(each, same) for each in (same, *others)]
    assert found == pytest.approx([1, 0.93, 0.5, 0, 0], abs=0.03)


def test_a_policys_format():
    style = dataclasses.replace(text_pairs.STYLE, chunk=8)
    assert read_style(json.loads(json.dumps(style.stored())), "m") == style
    with pytest.raises(InputError, match="newer format"):
        read_style({"dpjax": {"format": 2, "other": 1}}, "m")
    with pytest.raises(InputError, match="damaged"):
        read_style({"dpjax": {"format": 1, "chunk": 0}}, "m")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_and_nothing_recompiles(dpjax, monkeypatch):
    compiled, seen, run_steps = [], [], checkpoints.run_steps

    def listen(event, *_, **__):
        compiled.extend([event] if event.endswith("jaxpr_to_mlir_module_duration") else [])

    def counting(learner, steps, step, *others):
        return run_steps(
            learner, steps, lambda i: (step(i), seen.append(len(compiled)))[0], *others
        )

    jax.monitoring.register_event_duration_secs_listener(listen)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "run_steps", counting)
        whole = dpjax(*SMALL, "out=whole")
    jax.monitoring.unregister_event_duration_listener(listen)
    assert "Use public data only" in whole.err
    assert seen[0] > 0
    assert seen == [seen[0]] * 12
    runs = [
        [values(r.history.item) for r in records(p) if r.history.item]
        for p in Path("whole").glob("wandb/offline*/*.wandb")
    ]
    assert 12 in [sum("reward" in step for step in run) for run in runs]

    words = [*SMALL, "out=killed", "wandb.mode=disabled"]
    process = subprocess.Popen(
        [sys.executable, "-m", "dpjax", *words], env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    )
    while process.poll() is None and not list(Path("killed").glob("work/*/0/checkpoints/1/run")):
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    (folder,) = Path("killed").glob("work/*/0/checkpoints")
    (folder / "7").mkdir()
    resumed = dpjax(*words)
    assert "step 7 is damaged" in resumed.err
    assert "continuing from step 1" in resumed.err
    first, second, start = (
        next(Path().glob(f"{place}/model.safetensors")).read_bytes()
        for place in ("whole/work/*/0/policy", "killed/work/*/0/policy", "whole/work/*/0/start")
    )
    assert first == second != start
    assert rows_of("killed").sub_em[0] == rows_of("whole").sub_em[0]


@pytest.mark.slow
def test_it_learns_and_the_policy_answers_in_ask(dpjax):
    sizes = (
        "warm_start=400",
        "T=50",
        "examples=256",
        "method=noisy,shuffled",
        "wandb.mode=disabled",
    )
    outcome = dpjax(*SMALL[:3], *sizes, "out=out")
    rows = rows_of("out").set_index("method")
    gains = rows[["sub_em", "em"]].to_numpy() - rows[["sub_em_before", "em_before"]].to_numpy()
    assert (gains[0] >= 0.15).all()
    assert (gains[1] < 0.05).all()

    command = (
        outcome.err.split("To use the policy: dpjax ask FILE QUESTION ")[1].splitlines()[0].split()
    )
    command[command.index("--epsilon") + 1] = 50
    rng, right = np.random.default_rng(0), 0
    for _ in range(10):
        tokens, question, answers, _ = text_pairs.example(rng, 24)
        Path("list.txt").write_text(" ".join(text_pairs.WORDS[token] for token in tokens) + "\n")
        right += dpjax("ask", "list.txt", question, *command).out.split() == answers[0]
    assert right >= 6


@pytest.mark.slow
@pytest.mark.guards
def test_readings_draw_alike_on_one_device_and_two(tiny):
    model, style = lm.Local(tiny), Style(update="{chunk}", answer="{memory}", answer_tokens=3)

    def answers(devices):
        objective = Objective(prompt_tokens=60, reply_tokens=3, micro_batch=devices)
        actor = Actor(model, style, Learner(model.decoder, objective, 0, None), 3)
        return [made.answer for made in actor.read(seeded_key(1), [Reading("q", [], 1.0)] * 7, 1.0)]

    assert answers(1) == answers(2)
    assert len(set(answers(1))) > 1


def question_file(path):
    """SQuAD's form, with three questions on each paragraph, one of them worded alike."""
    paragraphs = [
        {
            "context": f"Box {i} holds {100 + i}.",
            "qas": [
                {"question": q, "answers": [{"text": 100 + i}]}
                for q in ("What?", f"{i}?", f"In {i}?")
            ],
        }
        for i in range(12)
    ]
    path.write_text(json.dumps({"data": [{"title": "T", "paragraphs": paragraphs}]}))
    return path


def test_training_never_sees_held_out_evidence(tiny, tmp_path):
    config = Config(
        model=str(tiny), embeddings=str(tiny), data=question_file(tmp_path / "q"), L=150, examples=5
    )
    rng, decode = np.random.default_rng(0), config.vocabulary().tokenizer.decode
    task = task_of(config, rng)
    hidden = {example.answers[0][0] for example in task.held_out(rng, 1)}
    seen = "".join(decode(example.tokens.tolist()) for example in task.training(rng, 200))
    assert {str(n) for n in range(100, 112) if f"holds {n}" not in seen} == hidden
    assert "36 fit" in task.split


def test_a_ready_made_question_is_held_out_in_every_context(tiny, tmp_path):
    aliases = [["x", "y"], ["Y", "x"], ["X", "z"], ["x"]]
    lines = [
        {"context": f"{i}", "input": f"{i % 4}?", "answers": aliases[i // 4]} for i in range(16)
    ]
    (tmp_path / "q").write_text("\n".join(map(json.dumps, lines)))
    config = Config(model=str(tiny), embeddings=str(tiny), data=tmp_path / "q", L=None, examples=1)
    assert "12 are trained on" in task_of(config, np.random.default_rng(0)).split


def test_new_weights_in_a_folder_are_another_point_and_another_reader(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    sizes = {"L": 150, "examples": 5, "epsilon": np.inf}
    config = Config(
        model=str(model), embeddings=str(tiny), data=question_file(tmp_path / "q"), **sizes
    )

    def names():
        return prepare_points(experiment, [config], "")[0][0].id, text.ModelReader(
            lm.Local(model)
        ).name

    before = names()
    assert names() == before
    weights = model / "rest.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert not set(names()) & set(before)
