"""Where the release's record is, and how a value is held to it."""

import dataclasses
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parent / "0.1.0"
EXACT = 1e-6  # for what the host works out: guarantees, settings and derived keys
ROUNDING = 1e-4  # of a float32 array's largest entry; other noise would move it by over 1e-2


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text("utf-8"))


def plain(value):
    """As JSON holds it."""
    if dataclasses.is_dataclass(value):
        value = dataclasses.asdict(value)
    if hasattr(value, "items"):
        return {key: plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        array = np.asarray(value)
        if array.dtype.kind == "f" and array.ndim:
            return {"shape": list(array.shape), "floats": [float(f"{x:.7g}") for x in array.flat]}
        return array.tolist()
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def changes(old, new, where="", rel=EXACT, zero=0.0):
    """What `new` has lost or changed. A mapping may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        if "floats" in old and old["shape"] == new.get("shape"):
            before, after = np.array(old["floats"]), np.array(new["floats"])
            if not (gap := np.abs(after - before).max()) <= ROUNDING * np.abs(before).max():
                yield f"{where} moved by {gap:g}, with entries up to {np.abs(before).max():g}"
            return
        for key, value in old.items():
            if key in new:
                yield from changes(value, new[key], f"{where}/{key}", rel, zero)
            else:
                yield f"{where}/{key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for i, pair in enumerate(zip(old, new, strict=True)):
            yield from changes(*pair, f"{where}[{i}]", rel, zero)
    elif isinstance(old, float) and isinstance(new, (int, float)):
        if not math.isclose(old, new, rel_tol=rel, abs_tol=zero):
            yield f"{where} was {old!r}, and is {new!r}"
    elif old != new:
        yield f"{where} was {old!r}, and is {new!r}"


def slow_but(names, quick):
    """Parameters, of which the default run takes those that match the pattern `quick`."""
    return [
        pytest.param(name, marks=() if re.fullmatch(quick, name) else pytest.mark.slow)
        for name in names
    ]


def assert_none(found):
    found = list(found)
    assert not found, "\n".join(found)


def columns(frame):
    """A table by column, with None for an empty cell."""
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def succeed(dpjax, *words):
    """What the command printed."""
    status, out, err = dpjax(*words)
    assert status == 0, err
    return out
