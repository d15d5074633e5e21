"""Private cross-attention (arXiv 2407.14717): K and V are private, and queries are public.

The privacy unit is one row of K and V together. The Flax layer is in `dpjax.attention.layer`.
"""

from dpjax.attention.api import FAMILY, attend, load, mechanism, release
from dpjax.attention.causal import append, open_stream
from dpjax.attention.per_query import Session
from dpjax.attention.problem import Ball, Box, Problem
from dpjax.attention.ranges import range_mechanism, range_query
from dpjax.attention.slots import Slots
from dpjax.attention.store import Store
from dpjax.attention.sums import distance_mechanism, distance_query
from dpjax.privacy import save

__all__ = [
    "FAMILY",
    "Ball",
    "Box",
    "Problem",
    "Session",
    "Slots",
    "Store",
    "append",
    "attend",
    "distance_mechanism",
    "distance_query",
    "load",
    "mechanism",
    "open_stream",
    "range_mechanism",
    "range_query",
    "release",
    "save",
]
