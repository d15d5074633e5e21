"""Count the marked values that stand-ins, or noise alone, let out whole.

    python scripts/count_leaks.py FILE

FILE is in presidio-research's format, and may be gzipped. Values under six characters are left
out, since they can turn up by chance.
"""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import lm, privacy, text
from dpjax.io.documents import read_text

SHORTEST = 6
COLUMNS = 30  # of the wrapped texts
EPSILON = 7


def wrapped(document: str) -> str:
    """Return the text with its lines broken between words."""
    lines = document.split("\n")
    return "\n".join(
        textwrap.fill(line, COLUMNS, break_long_words=False, break_on_hyphens=False)
        for line in lines
    )


def with_stand_ins(key: jax.Array, documents: list[str]) -> list[text.Protected]:
    """Protect each text on its own."""
    return [text.protect(jax.random.fold_in(key, i), each) for i, each in enumerate(documents)]


def with_noise(key: jax.Array, documents: list[str]) -> list[str]:
    """Return each text's noisy copy. Tokens get their noise one by one, so one call serves all."""
    vocabulary = text.load_vocabulary(lm.DEFAULT_MODEL)
    clean = list(map(vocabulary.encode, documents))
    noisy = text.sanitize(key, np.concatenate(clean), vocabulary, epsilon=EPSILON).tokens
    parts = np.split(noisy, np.cumsum(list(map(len, clean)))[:-1])
    return [vocabulary.tokenizer.decode(part.tolist()) for part in parts]


def report(name: str, records: list[dict[str, Any]], sent: list[str]) -> None:
    """Print how many values stand whole in what is sent, with job titles apart."""
    titles, others = [], []
    for record, document in zip(records, sent, strict=True):
        for span in record["spans"]:
            if len(value := " ".join(span["entity_value"].split())) >= SHORTEST:
                is_out = value in " ".join(document.split())
                (titles if span["entity_type"] == "TITLE" else others).append(is_out)
    print(
        f"{name}: {sum(others)} of {len(others)} values get out, "
        f"and {sum(titles)} of {len(titles)} job titles",
        flush=True,
    )


def share_replaced(records: list[dict[str, Any]], hidden: list[text.Protected]) -> float:
    """Return the share of the marked letters and digits that are replaced, job titles aside."""
    replaced = []
    for record, own in zip(records, hidden, strict=True):
        places = {i for span in own.spans for i in range(span.start, span.end)}
        for span in record["spans"]:
            if span["entity_type"] != "TITLE":
                marked = range(span["start_position"], span["end_position"])
                replaced += [i in places for i in marked if own.document[i].isalnum()]
    return float(np.mean(replaced))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    records = json.loads(read_text(parser.parse_args().file))
    documents, key = [record["full_text"] for record in records], privacy.seeded_key(0)
    hidden = with_stand_ins(key, documents)
    report("Stand-ins", records, [each.text for each in hidden])
    narrow = with_stand_ins(key, list(map(wrapped, documents)))
    report(f"Stand-ins, in lines of {COLUMNS} characters", records, [each.text for each in narrow])
    report(f"Noise alone, ε={EPSILON}", records, with_noise(key, documents))
    print(f"Stand-ins replace {share_replaced(records, hidden):.1%} of the letters and digits")


if __name__ == "__main__":
    main()
