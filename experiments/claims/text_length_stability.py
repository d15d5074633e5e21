"""Single-needle SubEM as the context grows."""

from typing import Any

from dpjax import falsify
from dpjax.experiments.claims import _learning
from dpjax.experiments.text import ablation


def judge(results: Any) -> list[falsify.Check]:
    points = results.points.sort_values("L")
    drop = results.measure(points.index, "sub_em", lambda scores: scores[0] - scores[-1])
    first, last = points.iloc[0], points.iloc[-1]
    name = f"fall in SubEM from L={first.L} to {last.L} ({first.reader} reader)"
    start = results.measure(points.index, "sub_em", lambda scores: scores[0])
    return [
        falsify.check(name, drop if len(points) > 1 else (0, -1, 1), most=0.1),
        _learning.guard(f"SubEM at L={first.L}", start, least=0.5),
    ]


def draw(figure: Any, results: Any) -> None:
    falsify.plot(figure.subplots(), results.points, "L", "sub_em", yscale="linear", ylim=(0, 1.05))


experiment = ablation.experiment

claim = falsify.Claim(
    statement="With chunked reading and a memory, accuracy holds as the context grows.",
    source="arXiv 2610.13132, the needle results",
    kind="ours",
    caveat="This tests our extractive reader, in place of the paper's trained 7B model.",
    rule=(
        "Refuted if SubEM falls by over 10 points from the shortest context to the longest. It is "
        "not supported unless half the needles are found in the shortest."
    ),
    limits=(
        "That reader ranks passages by BM25, which length hardly troubles. With a server, "
        "reader=model tests a language model. The control reads the first 512 tokens alone. At "
        "full size it finds so few needles in the shortest context that it has little room to "
        "fall, and it fails to flip the claim; on the quick grid it does flip it."
    ),
    trials=8,
    grid={"L": [4096, 32768, 131072]},
    quick={"trials": 4, "L": [512, 4096], "haystack": "filler", "epsilon": 9},
    control={"method": "truncated"},
    judge=judge,
    draw=draw,
)
