"""The script that reproduces a violation, and the files that it reads."""

import io
import sys
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from dpjax.audit.counting import Plan
from dpjax.audit.result import Audit
from dpjax.audit.workers import pickled
from dpjax.io.arrays import npz_bytes
from dpjax.io.atomic import write_atomic
from dpjax.io.code import is_library

# Every value goes in through repr, so no name or path can become code.
_SCRIPT = '''\
"""Audit the pair that a search found, on new runs. The exit status is 1 while it is violated."""

import {imports}
from pathlib import Path

import numpy as np

from dpjax.audit import audit
from dpjax.io.code import function_named

HERE = Path(__file__).parent
{lines}

found = audit(
    mechanism,
    a,
    b,
{options}
)
print(found)
sys.exit(int(found.violated))
'''


def write_script(folder: Path, plan: Plan, adjacency: str, found: Audit) -> Path:
    """Write `reproduce.py` and the files that it reads, and return its path."""
    assert found.neighbours is not None
    functions = {"mechanism": plan.mechanism} | ({"score": plan.score} if plan.score else {})
    lines = [_code_for_function(folder, name, value) for name, value in functions.items()]
    lines.append(_code_for_neighbours(folder, found.neighbours))
    options: dict[str, str | float] = {
        "adjacency": adjacency,
        "epsilon": plan.epsilon,
        "delta": plan.rule.delta,
        "confidence": plan.rule.confidence,
        "seconds": max(2 * plan.seconds, 60.0),
        "runs": min(max(4 * found.runs, 10**6), 10**9) if found.runs else 0,
        "seed": (plan.seed + 1) % 2**63,
    }
    if plan.host is not None:
        options["host"] = plan.host
    options |= {name: False for name in ("last_bits", "from_inside") if not getattr(plan, name)}
    given = [f"    {name}={value!r}," for name, value in options.items()]
    if plan.score:
        given.append("    score=score,")
    body = "\n".join(lines)
    text = _SCRIPT.format(
        imports="pickle\nimport sys" if "pickle.loads(" in body else "sys",
        lines=body,
        options="\n".join(given),
    )
    write_atomic(folder / "reproduce.py", text.encode())
    return folder / "reproduce.py"


def _code_for_function(folder: Path, name: str, function: object) -> str:
    """Return the code that loads a function, by name if it can, so that a later fix is seen."""
    module, own = (getattr(function, key, "") for key in ("__module__", "__name__"))
    file = getattr(sys.modules.get(module), "__file__", None)
    folders = [str(Path(x).absolute()) for x in sys.path if Path(x).is_dir()]
    search_path = f"sys.path += {[x for x in folders if not is_library(Path(x))]!r}\n"
    if file and module != "__main__" and getattr(sys.modules[module], own, None) is function:
        where = module if "." in module or is_library(Path(file)) else Path(file).absolute()
        return f"{search_path}{name} = function_named({f'{where}:{own}'!r})"
    if packed := pickled(function, [function]):
        write_atomic(folder / f"{name}.pkl", packed)
        return (
            f"{search_path}# A copy from the search. Import yours here to test a change.\n"
            f'{name} = pickle.loads((HERE / "{name}.pkl").read_bytes())'
        )
    return f'{name} = function_named("module:function")  # it could not be copied: name yours here'


def _code_for_neighbours(folder: Path, pair: tuple[Any, Any]) -> str:
    """Save the pair, as files for `--neighbours` where it can, and return the code to load it."""
    if all(isinstance(side, np.ndarray) for side in pair):
        for name, side in zip("AB", pair, strict=True):
            np.save(content := io.BytesIO(), side)
            write_atomic(folder / f"{name}.npy", content.getvalue())
        return 'a, b = np.load(HERE / "A.npy"), np.load(HERE / "B.npy")'
    if type(pair[0]) is dict and all(
        isinstance(k, str) and isinstance(x, np.ndarray) for k, x in pair[0].items()
    ):
        for name, side in zip("AB", pair, strict=True):
            write_atomic(folder / f"{name}.npz", npz_bytes(side))
        return 'a, b = dict(np.load(HERE / "A.npz")), dict(np.load(HERE / "B.npz"))'
    write_atomic(folder / "neighbours.pkl", cloudpickle.dumps(pair))
    return 'a, b = pickle.loads((HERE / "neighbours.pkl").read_bytes())'
