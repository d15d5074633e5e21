"""The keys that describe a user's table, for `dpjax release` and for experiments."""

import dataclasses
from pathlib import Path
from typing import Any

from dpjax import settings
from dpjax.errors import InputError
from dpjax.io.tables.table import ReadingKeys


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableKeys(ReadingKeys):
    """The keys that name a table and describe its columns."""

    data: Path
    task: str
    target: str
    features: str | None = None  # [age, dose]
    bounds: str | None = None  # {age: [0, 100]}
    categories: str | None = None  # {arm: [drug, placebo]}
    ids: str | None = None  # "number" if 007 is 7, and else "text"

    def table_arguments(self) -> dict[str, Any]:
        """Return these keys as the arguments of `read_tasks`."""
        features = settings.structure("features", self.features)
        bounds = settings.structure("bounds", self.bounds)
        categories = settings.structure("categories", self.categories)
        if isinstance(features, dict):
            raise InputError(f"features must look like [age, dose], got {self.features}")
        names = {"task": self.task, "target": self.target, "ids": self.ids} | self.reading()
        return names | {"features": features, "bounds": bounds, "categories": categories}
