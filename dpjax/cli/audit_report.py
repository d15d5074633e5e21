"""What `dpjax audit` writes: audit.json and the trade-off curve."""

import json
import math
from pathlib import Path
from typing import Any

from dpjax.audit import Audit
from dpjax.io.atomic import write_atomic

FORMAT = 1


def save(out: Path, name: str, found: dict[str, Audit]) -> None:
    """The curve is that of the first audit, if that counted any runs."""
    from matplotlib.figure import Figure  # slow to import

    from dpjax.sweep.plots import save_figure_as

    records = [
        {key: _plain(value) for key, value in (vars(each) | {"neighbours": pair}).items()}
        for pair, each in found.items()
    ]
    content = {"format": FORMAT, "mechanism": name, "audits": records}
    write_atomic(out / "audit.json", json.dumps(content).encode())
    figure, worst = Figure(figsize=(9, 4.2), layout="constrained"), next(iter(found.values()))
    if not worst.counted:
        (out / "trade_off.png").unlink(missing_ok=True)  # an earlier audit's
        return
    for axes, log in zip(figure.subplots(1, 2), (False, True), strict=True):
        worst.draw(axes, log=log)
    figure.suptitle(f"{name}: {worst.verdict}, ε ≥ {worst.lower_bound:.3g}", parse_math=False)
    save_figure_as(figure, out / "trade_off")


def _plain(value: Any) -> Any:
    """JSON has no infinity."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return str(value) if isinstance(value, Path) else None if value == math.inf else value
