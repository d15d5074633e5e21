"""Private retrieval from a dense associative memory (BRACE, arXiv 2610.11218).

The bank is private, and the privacy unit is one memory. Queries are public, and each spends budget.
"""

from dpjax.memory.api import FAMILY, mechanism, retrieve
from dpjax.memory.limit_law import limit_regions
from dpjax.memory.problem import Problem, Retrieval, load
from dpjax.memory.ratio import error_bars
from dpjax.memory.store import Store
from dpjax.memory.walk import diagnose
from dpjax.privacy import save

__all__ = [
    "FAMILY",
    "Problem",
    "Retrieval",
    "Store",
    "diagnose",
    "error_bars",
    "limit_regions",
    "load",
    "mechanism",
    "retrieve",
    "save",
]
