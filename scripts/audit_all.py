"""Audit every method at ε=1 and δ=1e-5: from inside, on its hardest neighbours, and by a search.

    python scripts/audit_all.py [RUNS [SECONDS [NAME ...]]]

RUNS=0 audits only from inside, and SECONDS=0 makes no search.
The exit status is 1 if a method breaks its guarantee.
"""

import os
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # or XLA logs false alarms about its cache

from dpjax.audit.methods import SEARCHED, audit_pairs, hardest
from dpjax.experiments import audits
from dpjax.sweep import devices


def main(runs: str = "1e6", seconds: str = "60", *names: str) -> int:
    """Print a line for each method, and return the exit status."""
    devices.configure(cpu_devices=1)
    broken = False
    for name in map(audits.full_name, names or audits.NAMES):
        family, _, method = name.partition(".")
        pairs = hardest(audits.FAMILIES[family], method, 1, 1e-5)
        is_metric = any(pair.distance for pair in pairs.values())
        limit = None if is_metric else float(seconds) or None
        found = audit_pairs(pairs, epsilon=1, delta=1e-5, runs=int(float(runs)), seconds=limit)
        pair, worst = next(iter(found.items()))
        is_private = any(each.mechanism.guarantee for each in pairs.values())
        promised = f"{worst.epsilon:.3g}" if is_private else "none"
        search = found.get(SEARCHED)
        spent = max(each.inside.share for each in found.values() if each.inside)
        print(
            f"{name:24} {worst.lower_bound:6.3g}  guarantee {promised:6} {worst.verdict} ({pair})"
            + (f"; from inside it spends {spent:.2%}" if spent else "")
            + (f"; the search: {search.lower_bound:.3g}, {search.verdict}" if search else ""),
            flush=True,
        )
        broken |= worst.violated and is_private
    return int(broken)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
