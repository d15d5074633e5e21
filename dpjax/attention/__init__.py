"""Private cross-attention (arXiv 2407.14717): K and V are private, and queries are public.

The privacy unit is one row of K and V together. The Flax layer is in `dpjax.attention.layer`.
"""

from dpjax.attention.distance import distance_mechanism, distance_query
from dpjax.attention.domains import Ball, Box
from dpjax.attention.family import FAMILY, attend, mechanism
from dpjax.attention.methods.causal import append, open_stream
from dpjax.attention.methods.per_query import Session
from dpjax.attention.once import release
from dpjax.attention.problem import Problem
from dpjax.attention.ranges import range_mechanism, range_query
from dpjax.attention.short import Slots
from dpjax.attention.storage import load
from dpjax.attention.store import Store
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
