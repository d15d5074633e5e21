"""Lower bounds on ε, for any function of a key and data, and the check of a whole method."""

from dpjax.audit.canaries import audit_canaries
from dpjax.audit.given_pair import audit
from dpjax.audit.methods import check_method
from dpjax.audit.result import Audit, Inside
from dpjax.audit.searching import assert_no_violation, search

__all__ = [
    "Audit",
    "Inside",
    "assert_no_violation",
    "audit",
    "audit_canaries",
    "check_method",
    "search",
]
