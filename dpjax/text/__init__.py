"""Private question answering over long text (DP-MIND, arXiv 2610.13132).

`sanitize` makes the release. `read` shows a reader the release and the question, and nothing else.
`restore` then brings clean text back into the answer, on the trusted side. `protect` replaces names
and numbers by stand-ins, and `leaks` measures what the noise lets through.
"""

from dpjax.privacy import save
from dpjax.text.attack import Leaks, leaks
from dpjax.text.calibration import epsilon_for
from dpjax.text.family import FAMILY, mechanism, sanitize
from dpjax.text.mechanisms import Problem
from dpjax.text.readers import ExtractiveReader, ModelReader, SpanReader
from dpjax.text.reading import Reader, read
from dpjax.text.redaction.protected import Protected, protect
from dpjax.text.redaction.spans import Span
from dpjax.text.release import Release, load
from dpjax.text.restoration import restore
from dpjax.text.scores import score
from dpjax.text.vocabulary import Vocabulary, load_vocabulary

__all__ = [
    "FAMILY",
    "ExtractiveReader",
    "Leaks",
    "ModelReader",
    "Problem",
    "Protected",
    "Reader",
    "Release",
    "Span",
    "SpanReader",
    "Vocabulary",
    "epsilon_for",
    "leaks",
    "load",
    "load_vocabulary",
    "mechanism",
    "protect",
    "read",
    "restore",
    "sanitize",
    "save",
    "score",
]
