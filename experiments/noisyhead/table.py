"""A user's table: one prompt for each task, tested on held-out tasks."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from dpjax import settings, sweep
from dpjax.errors import InputError
from dpjax.experiments.noisyhead import held_out
from dpjax.io.cache import file_states
from dpjax.io.tables.table import READING_KEYS, ReadingKeys
from dpjax.noisyhead.tasks import Tasks, read_tasks

_TABLE_KEYS = ("data", "task", "target", "features", "bounds", "categories", "ids", *READING_KEYS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableKeys(ReadingKeys):
    """The keys that describe a table, here and in `dpjax release`."""

    data: Path
    task: str
    target: str
    features: str | None = None  # [age, dose]
    bounds: str | None = None  # {age: [0, 100]}
    categories: str | None = None  # {arm: [drug, placebo]}
    ids: str | None = None  # "number" if 007 is 7, and else "text"

    def table_arguments(self) -> dict[str, Any]:
        features, bounds = (
            settings.structure("features", self.features),
            settings.structure("bounds", self.bounds),
        )
        categories = settings.structure("categories", self.categories)
        if isinstance(features, dict):
            raise InputError(f"features must look like [age, dose], got {self.features}")
        names = {"task": self.task, "target": self.target, "ids": self.ids} | self.reading()
        return names | {"features": features, "bounds": bounds, "categories": categories}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(TableKeys, held_out.Config):
    """A table's keys, and those of every experiment on one."""


_read: dict[tuple[TableKeys, Any], Tasks] = {}


def prepare(config: Config) -> sweep.Setup:
    tasks = _tasks(config)
    setup = held_out.setup(config, tasks, config.data)
    return dataclasses.replace(setup, replaced={**setup.replaced, "features": _features(tasks)})


def load(config: Any) -> held_out.Rows:
    return held_out.rows_of(_tasks(config), config)


def _tasks(config: Any) -> Tasks:
    """The table, read once for all points, whether or not they have `features` filled in."""
    keys = TableKeys(**{key: getattr(config, key) for key in _TABLE_KEYS})
    changed = file_states(keys)
    if (keys, changed) not in _read:
        tasks = _read[keys, changed] = read_tasks(keys.data, **keys.table_arguments())
        _read[dataclasses.replace(keys, features=_features(tasks)), changed] = tasks
    return _read[keys, changed]


def _features(tasks: Tasks) -> str:
    return json.dumps(tasks.columns.features, ensure_ascii=False)


experiment = held_out.experiment_of(Config, prepare, load, _TABLE_KEYS)
