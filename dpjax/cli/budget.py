"""`dpjax budget`, which shows what each data set has spent, and the other commands' `budget=`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.overrides import parse_values
from dpjax.privacy.ledger import (
    Charge,
    Ledger,
    datasets_of,
    open_ledger,
    origin_of,
    set_budget,
    totals,
)


def budget(name: str | None) -> str:
    """Describe every data set, or else one data set or file with each of its releases."""
    with open_ledger() as ledger:
        if not ledger.datasets:
            return "Nothing has been released yet."
    if name is None:
        return "\n".join(summary(ledger, each) for each in ledger.datasets)
    found = [name] if name in ledger.datasets else datasets_of(ledger, origin_of(name, None))
    if not found:
        raise unknown("data set", name, ledger.datasets)
    lines = []
    for each in found:
        lines += [summary(ledger, each), *map(_line, ledger.charges_of(each))]
    return "\n".join(lines)


def keep_budget(given: Mapping[str, str]) -> None:
    """Record the budget before any other key is read, since any of them may be refused."""

    def value(key: str, kind: type) -> Any:
        first, *more = parse_values(key, given.get(key, "null"), kind)
        if more:
            raise InputError(f"{key} takes one value, got {given[key]}")
        return settings.coerce(key, first, kind, optional=True)

    if "budget" in given and given.keys() & {"data", "dataset"}:
        set_budget(origin_of(value("data", Path), value("dataset", str)), value("budget", float))


def summary(ledger: Ledger, name: str) -> str:
    """State a data set's budget and its total, in one line."""
    charges, limit = ledger.charges_of(name), ledger.datasets[name].budget
    opening = f"{name} has " + ("no budget" if limit is None else f"a budget of epsilon={limit:g}")
    if not charges:
        return f"{opening}, and has spent nothing."
    spent = [str(total) for total in totals(charges)]
    if any(charge.family == "text" and charge.guarantee for charge in charges):
        spent[-1] += " (a text's guarantee covers only what lies outside any stand-ins)"
    if any(charge.guarantee is None for charge in charges):
        spent.insert(0, "text without noise, which no guarantee covers")
    releases = "1 release" if len(charges) == 1 else f"{len(charges)} releases"
    return f"{opening}, and has spent in {releases}: {'; and apart from that, '.join(spent)}."


def _line(charge: Charge) -> str:
    made = f"{charge.time or 'undated'}  {charge.family} {charge.method}"
    return f"  {made}  {charge.guarantee or 'no guarantee'}  {charge.path or '(no file)'}"
