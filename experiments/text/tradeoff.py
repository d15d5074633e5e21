"""What noise and stand-ins each cost in answers, and what each keeps from an attacker."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from dpjax import sweep, text
from dpjax.errors import InputError, count, unknown
from dpjax.experiments.text import common
from dpjax.experiments.text.privacy import law_of
from dpjax.experiments.text.questions import read_questions
from dpjax.lm.heads import DEFAULT_MASKED, load_headed
from dpjax.privacy.secure_keys import numpy_generator
from dpjax.text import attack
from dpjax.text.attack import marked, scored
from dpjax.text.calibration import public_prose
from dpjax.text.readers import DEFAULT_SPAN_MODEL, best_spans
from dpjax.text.redaction.finding import detect
from dpjax.text.redaction.names import TAGGER
from dpjax.text.redaction.protected import origins, protect_found, token_ranges
from dpjax.text.redaction.rules import Rules
from dpjax.text.redaction.spans import KINDS
from dpjax.text.redaction.visible import visible
from dpjax.text.scores import score_all

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WAYS = {"none": ("noise alone", "#d55e00", "s"), "auto": ("stand-ins and noise", "#0072b2", "o")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Noise):
    data: Path
    protect: str = "auto"
    examples: int = 64  # questions in a trial
    attacked: int = 3  # of their passages
    model: str = DEFAULT_SPAN_MODEL
    tagger: str = TAGGER
    attacker: str = DEFAULT_MASKED


class Case(NamedTuple):
    """A passage and a question about it, as they are and with stand-ins."""

    passage: str
    answers: list[list[str]]
    question: str
    hidden: text.Protected


def prepare(config: Config) -> sweep.Setup:
    """Check the settings, and set up the point."""
    if config.protect not in _WAYS:
        raise unknown("protect", config.protect, _WAYS)
    most = len(read_questions(config.data).questions)
    if not count("attacked", config.attacked) <= count("examples", config.examples) <= most:
        raise InputError(f"attacked must be at most examples, and examples at most {most}")
    return config.setup()


def data(key: jax.Array, config: Config) -> list[Case]:
    """Draw a trial's questions, and find their values in one pass of the tagger."""
    questions = read_questions(config.data).questions
    drawn = [
        questions[i] for i in numpy_generator(key).permutation(len(questions))[: config.examples]
    ]
    pairs = [["".join(each.gold) or each.context or "", each.text] for each in drawn]
    copies = [visible(part) for pair in pairs for part in pair]
    tagger = load_headed(config.tagger, "classifier")
    found, cases = detect(copies, KINDS, tagger), []
    for i, (each, (passage, _)) in enumerate(zip(drawn, pairs, strict=True)):
        own, own_key = slice(2 * i, 2 * i + 2), jax.random.fold_in(key, i)
        hidden = protect_found(own_key, copies[own], found[own], Rules(), tagger)
        cases.append(Case(passage, each.answers, each.text, hidden))
    return cases


def trial(key: jax.Array, cases: list[Case], config: Config) -> dict[str, float]:
    """Return the scores of the restored answers, and the shares that an attacker recovers."""
    noise_key, law_key = jax.random.split(key)
    vocabulary, hides = config.vocabulary(), config.protect == "auto"
    examples = [common.Example(vocabulary.encode(c.passage), c.question, c.answers) for c in cases]
    sent, questions = config.sanitize_all(noise_key, examples), [case.question for case in cases]
    if hides:
        sent = [case.hidden.cover(noisy) for case, noisy in zip(cases, sent, strict=True)]
        questions = [case.hidden.question for case in cases]
    pairs = [(question, release.text) for question, release in zip(questions, sent, strict=True)]
    spans, scores = best_spans(text.SpanReader(config.model), pairs), []
    for case, release, (_, span) in zip(cases, sent, spans, strict=True):
        if hides:
            scores.append(score_all(case.hidden.restore(span, release), case.answers))
        else:
            scores.append(score_all(text.restore(span, release, case.passage), case.answers))
    some = slice(config.attacked)
    leaked = _attacked(law_key, config, cases[some], sent[some])
    means = {name: float(np.mean([getattr(s, name) for s in scores])) for name in ("f1", "em")}
    return means | {"recovered": leaked.with_context, "recovered_spans": leaked.spans}


def _attacked(
    key: jax.Array, config: Config, cases: list[Case], sent: list[text.Release]
) -> text.Leaks:
    """Return what an attacker recovers. It does not try to name a replaced token."""
    vocabulary, noisy = config.vocabulary(), np.concatenate([each.tokens for each in sent])
    guesses = noisy
    if config.epsilon < math.inf:
        public = vocabulary.encode(public_prose())
        counts = np.bincount(public, minlength=len(vocabulary.table.rows))
        law = law_of(key, config, public)
        guesses = attack.with_context(law, counts, noisy, vocabulary, config.attacker)
    cleans, rights, ranges = list[np.ndarray](), [], []
    cuts = np.cumsum([len(release.tokens) for release in sent])[:-1]
    for case, guess in zip(cases, np.split(guesses, cuts), strict=True):
        clean, before = vocabulary.encode(case.passage), sum(map(len, cleans))
        places = np.arange(len(clean))
        if config.protect == "auto":  # where each sent token came from
            places = origins(case.hidden, vocabulary, clean)
        right = np.zeros(len(clean), bool)
        right[places[places >= 0]] = guess[places >= 0] == clean[places[places >= 0]]
        own = token_ranges(vocabulary, clean, case.passage, marked(case.passage))
        ranges += [(first + before, stop + before, space) for first, stop, space in own]
        cleans.append(clean)
        rights.append(right)
    right = np.concatenate(rights)
    return scored(np.concatenate(cleans), right, right, ranges)


def summary(results: sweep.Results) -> dict[str, "Figure"]:
    """Draw F1 against the share recovered, with and without stand-ins."""
    from matplotlib.figure import Figure

    from dpjax.sweep.style import keep_within_one

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    titles = {"recovered": "all tokens", "recovered_spans": "names and long numbers"}
    keys = ["protect", *(key for key in results.axes if key not in ("protect", "epsilon"))]
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (x, title) in zip(panels, titles.items(), strict=True):
        for (way, *_), line in results.points.sort_values("epsilon").groupby(keys):
            name, colour, marker = _WAYS[way]
            bars = (line.f1_high - line.f1, line[f"{x}_high"] - line[x])
            axes.errorbar(
                line[x], line.f1, *bars, color=colour, marker=marker, elinewidth=0.6, label=name
            )
            for _, point in line.iterrows():
                plain = "stand-ins alone" if way == "auto" else "clean"
                note = plain if point.epsilon == math.inf else f"ε={point.epsilon:g}"
                axes.annotate(
                    note,
                    (point[x], point.f1),
                    (4 if point[x] < 0.7 else -4, -11),
                    horizontalalignment="left" if point[x] < 0.7 else "right",
                    textcoords="offset points",
                    fontsize=8,
                    color=colour,
                )
        axes.set(xlabel=f"Share recovered of {title}", xlim=(0, 1))
        keep_within_one(axes)
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("F1")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    return {"F1 against what is recovered": figure}


experiment = sweep.Experiment(
    config=Config,
    family=text.FAMILY,
    method_key="mechanism",
    prepare=prepare,
    data=data,
    data_keys=("data", "examples", "tagger"),
    trial=trial,
    metrics=("f1", "em", "recovered", "recovered_spans"),
    summary=summary,
    jit=False,
)
