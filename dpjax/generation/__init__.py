"""A language model that answers from private records, with a guarantee for each record.

`write_notes` releases what many records say, once, for any number of questions. A `Store` answers
questions that no one planned. `answer` writes one answer token by token, by any rule of `FAMILY`.
"""

from dpjax.generation.answers import Answer, answer
from dpjax.generation.notes import Notes, load, write_notes
from dpjax.generation.reader import Reader
from dpjax.generation.rules import FAMILY, Logits, Problem
from dpjax.generation.store import Store

__all__ = [
    "FAMILY",
    "Answer",
    "Logits",
    "Notes",
    "Problem",
    "Reader",
    "Store",
    "answer",
    "load",
    "write_notes",
]
