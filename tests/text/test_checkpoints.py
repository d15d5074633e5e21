"""The training loop's checkpoints, on a learner that only counts."""

import errno
from unittest.mock import patch

import numpy as np
import pytest

from dpjax.text.training.checkpoints import run_steps


class Counter:
    def __init__(self):
        self.total, self.taken = np.zeros(1000), []

    def state(self):
        return [self.total]

    def restore(self, state):
        (self.total,) = state

    def step(self, number):
        self.total, self.taken = self.total + number + 1, [*self.taken, number]
        return {"reward": number}


def steps_taken(steps, folder):
    counter = Counter()
    history = run_steps(counter, steps, counter.step, folder, print)
    assert history == [{"reward": i} for i in range(steps)]
    assert (counter.total == steps * (steps + 1) / 2).all()
    return counter.taken


def test_one_wrong_bit_falls_back_to_the_checkpoint_before(tmp_path):
    steps_taken(3, tmp_path / "saved")
    path = tmp_path / "saved/3/run/run.npz"
    content = bytearray(path.read_bytes())
    content[4000] ^= 1
    path.write_bytes(content)
    assert steps_taken(4, tmp_path / "saved") == [1, 2, 3]
    assert len(list(tmp_path.glob("damaged-3-*"))) == 1


def test_an_emptied_checkpoint_does_not_spoil_the_one_before(tmp_path):
    steps_taken(1, tmp_path / "saved")
    (tmp_path / "saved/2").mkdir()
    assert steps_taken(3, tmp_path / "saved") == [1, 2]


def test_a_passing_read_error_is_not_damage(tmp_path):
    steps_taken(1, tmp_path / "saved")
    stale = OSError(errno.ESTALE, "stale handle")
    with patch("numpy.load", side_effect=stale), pytest.raises(OSError, match="stale"):
        steps_taken(2, tmp_path / "saved")
    assert steps_taken(2, tmp_path / "saved") == [1]


def test_a_kill_while_saving_is_no_damage_and_two_checkpoints_are_kept(tmp_path):
    steps_taken(1, tmp_path / "saved")
    (tmp_path / "saved/2/.half.draft").mkdir(parents=True)
    assert steps_taken(2, tmp_path / "saved") == [1]
    assert steps_taken(3, tmp_path / "saved") == [2]
    assert sorted(path.name for path in tmp_path.glob("saved/*")) == ["2", "3"]
    assert not list(tmp_path.glob("damaged-*"))
