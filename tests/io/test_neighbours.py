"""Change one record of a file in any way: it is refused, or its release is a neighbour's."""

import collections
import contextlib
import gzip
import io
import itertools
import json
import zlib
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from dpjax import InputError, attention, lm, memory
from dpjax.io.tables.matrix import from_python
from dpjax.io.tables.read import read_table
from dpjax.io.tables.table import Options
from dpjax.memory.files import FileKeys
from dpjax.noisyhead import tables
from dpjax.noisyhead.tasks import read_tasks
from dpjax.privacy import seeded_key
from dpjax.privacy.release import read_header

N = 24
RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0.1, 0.9, (2, N)).round(3).tolist()
# The other records are awkward too: ids like comments, inch marks, and cells of several lines.
REMARKS = ["", 'a 12"', "two\nlines", "", "Hi, it broke", "Мир"] * (N // 6)
TEXTS = [f"ticket {i}" if i % 5 else f"\nticket {i}, again" for i in range(N)]
KINDS = ["a", "b"] * (N // 2)
PEOPLE = ["#1", *(f"#{2 + i // 2}" for i in range(N - 2)), "#99"]  # the first and last have one row

RELEASES = {
    "noisyhead": (
        {"who": PEOPLE, "x": X, "y": Y, "remark": REMARKS},
        ["noisyhead", "task=who", "target=y", "method=scalar", "bounds={y: [0, 1]}"],
    ),
    "keys and values": (
        {"name": [f"p{i}" for i in range(N)], "k0": X, "v0": Y, "remark": REMARKS},
        ["attention", "method=sketch"],
    ),
    "labels": (
        {"remark": REMARKS, "k0": X, "k1": Y, "kind": KINDS},
        ["attention", "label=kind", "labels=[a, b]", "method=sketch"],
    ),
    "texts": (
        {"text": TEXTS, "kind": KINDS},
        ["attention", "text=text", "label=kind", "labels=[a, b]", "method=sketch"],
    ),
    "memory": (
        {"name": [f"p{i}" for i in range(N)], "x": X, "y": Y, "remark": REMARKS},
        ["memory", "queries=q.npy", "r=1", "T=1"],
    ),
}

CELLS = [None, "", "NA", "oops", "Mean", "Total", "# x", "Source: me", "1,5", "1.234", "007", "5%"]
CELLS += ['"', '"open', 'shut"', "a\nb", "a\rb", "a;1;2", "[1, 2]", [1, 2], {"a": 1}, True, "é"]
CELLS += [float("inf"), 1e200, 10**20, 0.5, -7]
LINES = [b"", b"{0}{0}{0}", b'"', b'"{line}', b'{line}"', b'a{0}"b', b"# note", b"oops", b"---"]
LINES += [b"{header}", b"{line}{0}1", b"1;2;3", b"1 2 3", b"Ren\xe9e{line}", b"{line}\r{line}"]
LINES += [b"null", b"[1, 2]", b'{"x": 1}', b'{"X": 1, "k2": 1, "K": 1}', b"{line} {line}"]


def delimited(mark, **options):
    return lambda frame: frame.to_csv(index=False, sep=mark, **options).encode()


def binary(write):
    def content(frame):
        write(frame, buffer := io.BytesIO())
        return buffer.getvalue()

    return content


def typed(frame):
    """As pandas would load it: a column is numbers, or else text."""
    frame = frame.infer_objects()
    for name in frame.columns[frame.dtypes == np.dtype(object)]:
        frame[name] = ["" if cell is None else str(cell) for cell in frame[name]]
    return frame


def arrays(frame, buffer):
    columns = {name: np.array(cells.tolist()) for name, cells in typed(frame).items()}
    np.save(buffer, np.rec.fromarrays(list(columns.values()), names=list(columns)))


def sheet(frame, buffer):
    frame.map(lambda x: str(x) if isinstance(x, (list, dict)) else x).to_excel(buffer, index=False)


FORMATS = {
    "csv": delimited(","),
    "tsv": delimited("\t"),
    "semicolons": delimited(";", lineterminator="\r\n"),
    "gz": lambda frame: gzip.compress(delimited(",")(frame)),
    "jsonl": lambda frame: "".join(json.dumps(x) + "\n" for x in frame.to_dict("records")).encode(),
    "json": lambda frame: json.dumps(frame.to_dict("records")).encode(),
    "json columns": lambda frame: json.dumps(frame.to_dict("list")).encode(),
    "xlsx": binary(sheet),
    "parquet": binary(lambda frame, buffer: typed(frame).to_parquet(buffer)),
    "stata": binary(lambda x, buffer: typed(x).to_stata(buffer, write_index=False, version=118)),
    "npy": binary(arrays),
}
MARKS = {"csv": b",", "tsv": b"\t", "semicolons": b";", "jsonl": b","}


def changed(columns, form, rng):
    """Return the file with another first, last or middle record, and what was changed."""
    frame, write = pd.DataFrame(columns, dtype=object), FORMATS[form]
    # A task is its id, so a new id or an empty row must replace a whole task.
    row = int(rng.choice([0, N - 1] if "who" in columns else [0, 7, N - 1]))
    if form in MARKS and rng.random() < 0.4:
        line = LINES[rng.integers(len(LINES))]
        is_removal = line in (b"", b"{0}{0}{0}", b"---", b"{header}", b"null")
        if (is_removal and "who" in columns) or (not line and row == N - 1):
            return changed(columns, form, rng)
        whole, start, end = (write(frame[:rows]) for rows in (N, row, row + 1))
        header, own = whole.splitlines()[0], end[len(start) :].rstrip(b"\r\n")
        new = line.replace(b"{0}", MARKS[form]).replace(b"{header}", header)
        return start + new.replace(b"{line}", own) + whole[len(start + own) :], (row, line)
    for column in rng.permutation(frame.columns)[: rng.choice([1, 1, 2, 4])]:
        frame.at[row, column] = CELLS[rng.integers(len(CELLS))]
    is_empty = frame.loc[row].map(lambda cell: cell in (None, ""))
    if is_empty.get("who") or (is_empty.all() and form == "xlsx"):
        return changed(columns, form, rng)
    try:
        return write(frame), (row, frame.loc[row].tolist())
    except (ValueError, OverflowError):  # the format cannot hold that cell
        return changed(columns, form, rng)


Released = collections.namedtuple("Released", "public mechanism data")


@pytest.fixture
def release(dpjax, monkeypatch):
    """Run `dpjax release` on some bytes, and see what its mechanism was given."""
    drawn = []
    for module in (attention.api, memory.api, tables):

        def spy(mechanism, key, data, name, make=module.make_release):
            drawn.append((mechanism, jax.tree.map(np.asarray, data)))
            return make(mechanism, key, data, name)

        monkeypatch.setattr(module, "make_release", spy)
    monkeypatch.setattr(tables, "pick_queries", lambda _, sizes: np.cumsum(sizes) - sizes)
    monkeypatch.setattr(lm, "embed", lambda x, _, **__: np.array(list(map(embedded, x))))
    monkeypatch.setattr("dpjax.cli.release.prompt_to_record", lambda _: ())
    np.save("q.npy", [[0.5001, 0.5001]])

    def run(words, content):
        Path("data").write_bytes(content)
        Path("out").unlink(missing_ok=True)
        budget = ["epsilon=1", "delta=1e-7", "out=out", "data=data", f"dataset=d{len(drawn)}"]
        outcome = dpjax("release", *words, *budget)
        if outcome.status:
            assert outcome.status == 2, outcome.err
            return None
        saved = safetensors.numpy.load_file("out")
        shapes = {name: (array.shape, array.dtype) for name, array in saved.items()}
        counts = [float(saved.get("rows", 0)), len(jax.tree.leaves(drawn[-1][1])[0])]
        return Released((read_header("out"), shapes, counts), *drawn[-1])

    return run


def embedded(text):
    angle = zlib.crc32(text.encode())
    return np.float32([np.cos(angle), np.sin(angle)])


def assert_neighbours(name, a, b, change):
    assert a.public == b.public, change
    if name == "noisyhead":  # every method bounds what one prompt adds
        ours, theirs = (
            collections.Counter(map(bytes, np.column_stack(jax.tree.leaves(x.data))))
            for x in (a, b)
        )
        assert (ours - theirs).total() <= 1, change
        return
    # With one seed the noise is the same, so what is left is the change before noise.
    ours, theirs = (x.mechanism(seeded_key(0), x.data) for x in (a, b))
    std = a.mechanism.settings.get("noise_std") or float(ours.std)
    sensitivity = a.mechanism.guarantee.mu * std
    assert np.linalg.norm(ours.sums - theirs.sums) <= sensitivity * 1.001, change
    # A few rows could change within that, so count them as well.
    rows = [np.column_stack(x.data[: 1 if name == "memory" else 2]) for x in (a, b)]
    assert np.sum(~np.isclose(*rows, equal_nan=True).all(1)) <= 1, change


@pytest.mark.parametrize("changes", [2, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RELEASES)
def test_one_record_changes_only_itself(release, name, changes):
    (columns, words), accepted = RELEASES[name], collections.Counter()
    rng = np.random.default_rng([changes, len(name)])
    for form, write in FORMATS.items():
        original = release(words, write(pd.DataFrame(columns)))
        assert original is not None, form
        for _ in range(changes):
            content, change = changed(columns, form, rng)
            if (neighbour := release(words, content)) is not None:
                assert_neighbours(name, original, neighbour, (form, change))
                accepted[form] += 1
    assert accepted.total() > len(FORMATS) * changes / 2, accepted


OBJECTS = {
    "frame": lambda frame: frame,
    "inferred frame": lambda frame: frame.infer_objects(),
    "records": lambda frame: frame.to_dict("records"),
    "columns": lambda frame: frame.to_dict("list"),
}


def rows_of_tasks(table):
    tasks = read_tasks(table, "who", "y", guess=False)
    return np.column_stack([tasks.values, tasks.task]), tasks.columns


@pytest.mark.parametrize("kind", OBJECTS)
@pytest.mark.parametrize("name", ["noisyhead", "memory"])
@pytest.mark.slow
@pytest.mark.guards
def test_one_cell_of_a_table_from_python_changes_only_its_row(name, kind):
    """These two readers serve `fit_table`, and `release`, `retrieve` and a store's `insert`."""
    read = rows_of_tasks if name == "noisyhead" else lambda table: from_python("bank", table)
    frame, accepted = pd.DataFrame(RELEASES[name][0], dtype=object), 0
    rows, public = read(OBJECTS[kind](frame))
    for column, cell in itertools.product(frame.columns[:2], CELLS):
        neighbour = frame.copy()
        neighbour.at[0, column] = cell
        with contextlib.suppress(InputError):
            other_rows, other_public = read(OBJECTS[kind](neighbour))
            assert other_public == public, cell
            np.testing.assert_array_equal(other_rows[1:], rows[1:])
            accepted += 1
    assert accepted > len(CELLS)


@pytest.mark.parametrize("mark", [" ", ",", "\t"])
def test_one_line_of_a_bank_without_a_header_changes_only_its_row(tmp_path, mark):
    lines, accepted = [f"{x}{mark}{y}".encode() for x, y in zip(X, Y, strict=True)], 0
    for number, (row, line) in enumerate(itertools.product([0, 7], LINES)):
        for name, part in {
            b"{0}": mark.encode(),
            b"{header}": b"x,y",
            b"{line}": lines[row],
        }.items():
            line = line.replace(name, part)
        (path := tmp_path / str(number)).write_bytes(
            b"\n".join([*lines[:row], line, *lines[row + 1 :]])
        )
        with contextlib.suppress(InputError):
            bank, _ = FileKeys(data=path, header=None if row else False).read(guess=False)
            np.testing.assert_array_equal(np.delete(bank, row, 0), np.delete(np.c_[X, Y], row, 0))
            accepted += 1
    assert accepted > len(LINES) / 2


@pytest.mark.parametrize("multiline", [None, True])
@pytest.mark.parametrize("header", ["text", "text,b", "text\tb"])
def test_no_pair_of_stray_quotes_joins_other_rows(tmp_path, header, multiline):
    """Every file here has two awkward records, since it takes two quotes to enclose a third."""
    cells = ["plain", '"', '"open', 'shut"', '12"', '"a\nb"', '"\nb"', '"a\n"', '"a\n12"']
    rest, options = header[4:], Options(["text"], guess=False, prose=True, multiline=multiline)
    read = {}
    for first, last in itertools.product(cells, repeat=2):
        rows = [header, *(cell + rest for cell in (first, "between", last, "end"))]
        (path := tmp_path / "table").write_text("\n".join(rows))
        with contextlib.suppress(InputError):
            read[first, last] = read_table(path, options).columns[0].to_pylist()
    whole = {pair: texts for pair, texts in read.items() if len(texts) == 4}
    assert len(whole) > 8
    for (pair, ours), (other, theirs) in itertools.product(whole.items(), read.items()):
        if pair[0] == other[0]:
            assert ours[:2] + ours[3:] == theirs[:2] + theirs[3:], (pair, other)
        if pair[1] == other[1]:
            assert ours[1:] == theirs[1:], (pair, other)
