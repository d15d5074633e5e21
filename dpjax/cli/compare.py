"""`dpjax compare`: two folders, or two methods in one."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from dpjax import settings
from dpjax.errors import InputError
from dpjax.io.atomic import check_writable
from dpjax.sweep import api
from dpjax.sweep.comparison import write_comparison
from dpjax.sweep.storage import Store
from dpjax.sweep.style import Style


def compare(args: argparse.Namespace, words: Sequence[str]) -> None:
    style, others = Style(args.style, args.width), list(words)
    if len(words) == 1 and words[0].startswith("method="):
        others = settings.parse_values("method", words[0].removeprefix("method="), str)
        if len(others) != 2:
            raise InputError(f"{words[0]} must name two methods, as in method=mine:fit,noisyhead")
    names = [Path(each).absolute().name for each in (args.folder, *others)]
    out = args.out or Path("runs/compare", re.sub(r"[^\w.-]+", "_", "-".join(names))[:120])
    check_writable(out / "compare.html")
    if (out / "figures").exists() and not (out / "compare.csv").exists():
        raise InputError(f"{out} has figures that are not a comparison's; choose another --out")
    Store(out).check_links(["figures"])
    comparison = api.compare(args.folder, *others, metric=args.metric)
    write_comparison(comparison, out, style)
    print(f"{comparison!r}\nReport: {out / 'compare.html'}")
