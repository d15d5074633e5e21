"""Audit every method at ε=1 and δ=1e-5: on its hardest neighbours, and by a search from those.

    python scripts/audit_all.py [RUNS [SECONDS [NAME ...]]]

SECONDS is each search's; 0 is none. The exit status is 1 if a method breaks its guarantee.
"""

import sys

from dpjax.audit.methods import SEARCHED, audit_pairs, hardest
from dpjax.experiments import audits
from dpjax.sweep import devices


def main(runs: str = "1e6", seconds: str = "60", *names: str) -> int:
    devices.configure(cpu_devices=1)
    broken = False
    for name in map(audits.full_name, names or audits.NAMES):
        family, _, method = name.partition(".")
        pairs = hardest(audits.FAMILIES[family], method, 1, 1e-5)
        is_metric = any(pair.distance for pair in pairs.values())
        limit = None if is_metric else float(seconds) or None
        found = audit_pairs(pairs, epsilon=1, delta=1e-5, runs=float(runs), seconds=limit)
        pair, worst = next(iter(found.items()))
        is_private = any(each.mechanism.guarantee for each in pairs.values())
        promised = f"{worst.epsilon:.3g}" if is_private else "none"
        search = found.get(SEARCHED)
        print(
            f"{name:24} {worst.lower_bound:6.3g}  guarantee {promised:6} {worst.verdict} ({pair})"
            + (f"; the search: {search.lower_bound:.3g}, {search.verdict}" if search else ""),
            flush=True,
        )
        broken |= worst.violated and is_private
    return int(broken)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
