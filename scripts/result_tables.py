"""The layouts of the tables that write_results.py fills, and of the README's headline table."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

Cell = Any  # a mean and half its 95% interval, or else text
Rows = dict[str, dict[str, Cell]]  # by the row's label, and then the column's


class Grid(NamedTuple):
    """A table of a sweep's means. A cell's settings are `shared`, its column's and its row's.

    Among them, `y` names the metric, and `out` the sweep's folder in `runs`.
    """

    corner: str
    shared: str
    rows: dict[str, str]
    columns: dict[str, str]


def methods(*labels: str) -> dict[str, str]:
    """Return rows or columns whose labels open with a method's name, in backticks."""
    return {label: f"method={label.split('`')[1]}" for label in labels}


def along(key: str, label: str, *values: object) -> dict[str, str]:
    """Return a row or column for each value of a key."""
    return {label.format(value): f"{key}={value}" for value in values}


def printed(pattern: str, *columns: str) -> Callable[[str], Rows]:
    """Return the reader of a script's output, which makes a row of each match's groups."""
    return lambda output: {
        cells[0]: dict(zip(columns, cells, strict=True))
        for cells in re.findall(pattern, output, re.MULTILINE)
    }


PANELS = {
    "Chem97": "2,410 schools",
    "InstEval": "2,972 students",
    "nlswork": "4,711 women",
    "Males": "545 men",
    "PSID7682": "595 people",
    "Snmesp": "738 firms",
    "pbcseq": "312 patients",
}
SNIPER = {
    "NoisyMax3": 0.248,
    "NoisyMax4": 0.346,
    "SVT3": 0.172,
    "SVT4": 0.169,
    "SVT5": 1.76,
    "SVT6": 0.272,
}

TABLES: dict[str, Grid | Callable[[str], Rows]] = {
    "heads": Grid(
        "Method",
        "y=test_risk out=noisyhead_utility",
        methods("`shrunk`", "`scalar`, the head Γ = cI", "`dpsgd`")
        | {"`dpsgd`, set by hand": "out=by_hand"}
        | methods("`noisyhead`", "`ridge` (not private)", "`least_squares` (no training)")
        | {"Predicting zero": "method=zero", "The image's own mean": "method=mean"},
        {
            "N=1,000": "N=1000 tasks=isotropic",
            "N=16,000": "N=16000 tasks=isotropic",
            "N=1,000, anisotropic": "N=1000 tasks=anisotropic",
            "N=16,000, anisotropic": "N=16000 tasks=anisotropic",
            "MNIST": "out=noisyhead_mnist N=4000",
        },
    ),
    "hard_heads": Grid(
        "Tasks",
        "y=test_risk",
        {"Slopes on one line": "out=aligned", "Loose bounds": "out=loose"},
        methods("`shrunk`", "`dpsgd`", "`noisyhead`") | {"Predicting zero": "method=zero"},
    ),
    "depth": Grid(
        "Model",
        "y=test_risk method=transformer N=16000 tasks=isotropic",
        {
            "Linear attention": "attention=linear",
            "Softmax attention": "attention=softmax",
            "Linear, on 1,000 prompts": "N=1000",
            "Linear, on noisy labels": "tasks=noisy",
        },
        {"1 layer": "layers=1"} | along("layers", "{}", 2, 3, 4),
    ),
    "panels": Grid(
        "Table",
        "y=over_own_mean out=noisyhead_panels",
        {f"{name}, {tasks}": f"panel={name}" for name, tasks in PANELS.items()},
        methods("`mixed`", "`pooled`, one slope for all", "`noisyhead`")
        | {"`mixed`, trained on 100 tasks": "out=few_tasks"},
    ),
    "paper": Grid(
        "Setting",
        "y=excess_risk",
        {
            "Low dimension, N=1,000; the paper has 0.7407": "out=noisyhead_low_dim N=1000",
            "Low dimension, N=4,000; the paper has 0.05048": "out=noisyhead_low_dim N=4000",
            "High dimension; the paper has 1.68e-4": "out=noisyhead_high_dim",
            "Stopping at the best T; the paper has 4.88e-5": "out=noisyhead_early_stopping",
        },
        methods("`published`") | {"Predicting zero": "method=zero"},
    ),
    "poisoning": Grid(
        "Poison",
        "y=change",
        {
            "The weakest; the paper has 0.0048 and 0.032": "c=2 p=2",
            "The strongest; the paper has 0.0048 and 0.087": "c=4 p=2.1",
        },
        methods("`published`", "`ridge`"),
    ),
    "attention": Grid(
        "Rows",
        "y=rmse out=attention_rates",
        methods("`sketch`")
        | {"Linear attention": "out=linear"}
        | methods("`per_query`, 256 queries", "`tree`", "`published` (not private)")
        | {"The mean of V": "method=mean"},
        {"2¹⁰": "N=1024", "2¹⁴": "N=16384", "2¹⁷": "N=131072", "2²⁰": "N=1048576"},
    ),
    "slots": Grid(
        "Method",
        "y=accuracy",
        methods(
            "`slots`",
            "`probe`, a linear classifier by DP-SGD",
            "`centroids`, class means of privately centred keys",
            "`store`, over 1,000 queries",
            "`exact` (not private)",
        )
        | {"The commonest label": "method=mean"},
        {
            "ε=1": "epsilon=1 adjacency=replace-one",
            "ε=4": "epsilon=4 adjacency=replace-one",
            "ε=1, add/remove": "epsilon=1 adjacency=add_remove",
            "ε=4, add/remove": "epsilon=4 adjacency=add_remove",
        },
    ),
    "llm": Grid(
        "Heads",
        "y=against_mean",
        {f"Layer {i}, {L:,} tokens": f"layer={i} L={L}" for i in (0, 12) for L in (256, 4096)},
        methods("`per_query`, 8 queries", "`sketch`", "`slots`"),
    ),
    "memory": Grid(
        "Method",
        "y=mse",
        methods("`ratio`", "`wiener`, which has no β", "`brace`")
        | methods("`published` (proved only for ε=8.8)")
        | {"No noise": "method=clean", "The query itself": "method=query"}
        | {"The bank's mean": "method=mean"},
        along("beta", "β={}", 0.25, 0.5),
    ),
    "memory_store": Grid(
        "Queries",
        "y=error",
        {"1,000": "M=1000"},
        methods("`store`", "`ratio`") | {"The query itself": "method=query"},
    ),
    "tradeoff": Grid(
        "What is sent",
        "",
        {
            "The clean text": "protect=none epsilon=inf",
            "Stand-ins alone": "protect=auto epsilon=inf",
            "Noise alone, ε=7": "protect=none epsilon=7",
            "Both, ε=7": "protect=auto epsilon=7",
            "Noise alone, ε=5": "protect=none epsilon=5",
            "Both, ε=5": "protect=auto epsilon=5",
        },
        {
            "F1": "y=f1",
            "Tokens recovered": "y=recovered",
            "Names and long numbers recovered": "y=recovered_spans",
        },
    ),
    "values": printed(
        r"^(.*): (.*) values get out, and (.*) job titles",
        "What is sent",
        "Values that get out whole",
        "Job titles that do",
    ),
    "ask": printed(
        r"^(.*): (.*) right, (\d+) alone; F1 (.*)",
        "Asked by",
        "Right",
        "Right where the other is wrong",
        "F1",
    ),
    "noise": Grid(
        "Share of tokens",
        "",
        {
            "Sent unchanged": "y=kept",
            "Recovered one by one": "y=recovered",
            "Recovered with a language model": "y=recovered_context",
            "Recovered by always guessing the commonest": "y=prior_alone",
        },
        along("epsilon", "ε={}", 5, 6, 7),
    ),
    "needles": Grid(
        "Task",
        "y=sub_em",
        {
            "`single`": "out=single",
            "`multi_key`": "task=multi_key",
            "`multi_query`": "task=multi_query",
            "`single`, reading only the first 5,000 tokens": "out=truncated",
        },
        {
            "32K tokens": "L=32768",
            "512K": "L=524288",
            "512K, without restoration": "L=524288 y=sub_em_unrestored",
        },
    ),
    "reader": Grid(
        "Reader",
        "",
        {
            "Each chunk alone, then a vote (a weak baseline)": "method=chunks",
            "The warm start": "method=untrained",
            "Trained on clean text": "method=clean",
            "Trained on noisy text": "method=noisy lam=0",
            "The same, with the paper's consistency reward (`lam=0.25`)": "method=noisy lam=0.25",
        },
        {"Share of right answers": "y=sub_em", "Without restoration": "y=sub_em_unrestored"},
    ),
    "audits": printed(
        r"^(\S+) +(\S+) +guarantee (\S+) +(violated)",
        "Method",
        "Lower bound on ε",
        "Guarantee",
        "Verdict",
    ),
    "search": Grid(
        "Mechanism",
        "y=lower_bound",
        {f"{name}; DP-Sniper has {bound}": f"mechanism={name}" for name, bound in SNIPER.items()},
        {"Our lower bound on ε": ""},
    ),
    "generation": Grid(
        "Share of right answers",
        "y=right M=1000 method=notes",
        {"Notes: the diagnosis": "", "Notes: the treatment": "y=right_later"}
        | {
            f"Notes: the diagnosis, with {band} supporting records": f"y=right_from_{least}"
            for least, band in {
                0: "under 10",
                10: "10 to 19",
                20: "20 to 49",
                50: "50 to 99",
            }.items()
        }
        | {
            "The store, over 300 questions": "method=store M=300",
            "The store: wrong rather than withheld": "method=store M=300 y=wrong",
            "Slots with their defaults, given each record's diagnosis": "method=slots",
            "The 10 nearest records, with no privacy": "method=retrieval",
            "The model alone, with no records": "method=no_records",
        },
        {"Add/remove": "adjacency=add_remove", "Replace-one": "adjacency=replace-one"},
    ),
}


class Headline(NamedTuple):
    """A row of the README's table. A pair names a cell of `table`, by its row and its column."""

    task: str
    table: str
    ours: tuple[str, str]
    theirs: tuple[str, str]
    baseline: str
    without_privacy: tuple[str, str] | str  # text is for what holds by definition
    trivial: tuple[str, str] | str
    higher_wins: bool = False


HEADLINES = [
    Headline(
        "[Training an attention head](docs/results.md#noisyhead) on 16,000 prompts at ε=1: "
        "squared error",
        "heads",
        ("`shrunk`", "N=16,000, anisotropic"),
        ("`dpsgd`, set by hand", "N=16,000, anisotropic"),
        "DP-SGD set by hand",
        ("`ridge` (not private)", "N=16,000, anisotropic"),
        ("Predicting zero", "N=16,000, anisotropic"),
    ),
    Headline(
        "[Exam scores](docs/results.md#real-tables) from 2,410 schools at ε=1: relative error",
        "panels",
        ("Chem97, 2,410 schools", "`mixed`"),
        ("Chem97, 2,410 schools", "`pooled`, one slope for all"),
        "one slope for all schools",
        "",
        "1",
    ),
    Headline(
        "[Classifying Banking77's texts](docs/results.md#slots-and-stores) at ε=4: accuracy",
        "slots",
        ("`slots`", "ε=4"),
        ("`probe`, a linear classifier by DP-SGD", "ε=4"),
        "a linear classifier by DP-SGD",
        ("`exact` (not private)", "ε=4"),
        ("The commonest label", "ε=4"),
        higher_wins=True,
    ),
    Headline(
        "[Attention](docs/results.md#private-attention) over 2²⁰ short rows at ε=1: error",
        "attention",
        ("`sketch`", "2²⁰"),
        ("Linear attention", "2²⁰"),
        "linear attention",
        "0",
        ("The mean of V", "2²⁰"),
    ),
    Headline(
        "[Recalling MNIST codes](docs/results.md#associative-memory) at ε=1 a query: squared error",
        "memory",
        ("`ratio`", "β=0.5"),
        ("`wiener`, which has no β", "β=0.5"),
        "a Wiener filter",
        ("No noise", "β=0.5"),
        ("The query itself", "β=0.5"),
    ),
    Headline(
        "[Diagnosing from 5,000 records of free text](docs/generation.md#results) at ε=4: accuracy",
        "generation",
        ("Notes: the diagnosis", "Add/remove"),
        ("Slots with their defaults, given each record's diagnosis", "Add/remove"),
        "slots that are given the labels",
        ("The 10 nearest records, with no privacy", "Add/remove"),
        ("The model alone, with no records", "Add/remove"),
        higher_wins=True,
    ),
]
