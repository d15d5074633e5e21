"""What `tune` found, as the folder keeps it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dpjax import settings
from dpjax.settings import Interval
from dpjax.sweep.compute.sweep import check
from dpjax.sweep.define.options import PREFIX
from dpjax.sweep.define.request import Request
from dpjax.sweep.search.rounds import Cell, places
from dpjax.sweep.search.spaces import Space, describe_space
from dpjax.sweep.store.folder import Store
from dpjax.sweep.store.intervals import mean_and_half_width

_EDGE = 0.05  # of a range


class Best(NamedTuple):
    cell: Cell
    space: Space
    values: Cell
    tried: int
    failed: int

    @property
    def winner(self) -> Cell:
        return {**self.cell, **self.values}


def save_tuned(
    request: Request, found: Sequence[Best], metric: str, aim: str, notes: list[str]
) -> None:
    """Store the winners. Other settings keep their answers, and a beaten winner is set aside."""
    store = Store(request.out)
    answers = [*(store.found() or {}).get("answers", []), *_answers(request, found, metric)]
    names = {key for answer in answers for key in answer["searched"]}
    tuned = sorted(names | {name.removeprefix(PREFIX) for name in names})

    def setting(answer: dict[str, Any]) -> str:
        return str(sorted((key, v) for key, v in answer["cell"].items() if key not in tuned))

    kept = list({setting(answer): answer for answer in answers}.values())
    keys = dict.fromkeys(key for answer in kept for key in answer["place"])
    shown = [k for k in keys if len({str(answer["place"].get(k)) for answer in kept}) > 1]
    for answer in kept:
        method = [key for key in keys if key == request.experiment.method_key]
        answer["row"] = {k: answer["place"].get(k) for k in method + shown} | answer["result"]
    most = max((answer["result"]["candidates"] for answer in kept), default=0)
    if fewer := {answer["result"]["candidates"] for answer in kept} - {0, most}:
        notes = [
            *notes,
            f"The effort is unequal: a method has only {min(fewer)} candidates, and another "
            f"{most}. Options that a method's ranges leave out keep their defaults.",
        ]
    notes = notes + list(dict.fromkeys(note for answer in kept for note in answer["notes"]))
    content = {
        "title": "Tuned options",
        "aim": aim,
        "notes": notes,
        "tuned": tuned,
        "answers": kept,
    }
    store.save_found(content, set(store.ids()) - {answer["point"] for answer in kept})


def _answers(request: Request, found: Sequence[Best], metric: str) -> Iterator[dict[str, Any]]:
    for best in found:
        for point in check(request, [best.winner]).points:
            if (stored := Store(request.out).read(point.id)) is None:
                continue
            mean, half = mean_and_half_width(stored[0][metric].drop_null().to_numpy())
            (place,) = places(request, [best.winner], list(best.cell))
            name = place.get(request.experiment.method_key, request.name)
            text = " ".join(f"{key}={_short(value)}" for key, value in best.values.items())
            result: dict[str, Any] = {metric: mean, "low": mean - half, "high": mean + half}
            result |= {"candidates": best.tried, "failed": best.failed, "best": text}
            notes = [] if best.space else [f"{name} has no option to tune, and runs as it is."]
            notes += [
                f"The best {key.removeprefix(PREFIX)} of {name} is at an end of its range."
                for key, value in best.values.items()
                if _at_edge(best.space[key], value)
            ]
            promise, budget = point.setup.guarantee, getattr(point.config, "epsilon", None)
            if best.space and promise and budget and promise.epsilon > budget * (1 + 1e-9):
                notes.append(f"At its best options, {name} spends more than the asked epsilon.")
            asked = settings.plain(point.asked) | {"options": None}
            untuned = asked | {
                key: value
                for key, value in place.items()
                if key.startswith(PREFIX) and value is not None
            }
            yield {
                "point": point.id,
                "cell": untuned,
                "place": place,
                "values": dict(best.values),
                "searched": {key: describe_space({key: each}) for key, each in best.space.items()},
                "result": result,
                "notes": notes,
            }


def _short(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _at_edge(span: Interval | list[Any], value: float) -> bool:
    if isinstance(span, list) or span.whole:
        return False
    low, at, high = (math.log(v) if span.log else v for v in (span.low, value, span.high))
    return min(at - low, high - at) < _EDGE * (high - low)
