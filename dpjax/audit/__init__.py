"""Lower bounds on ε, for any function of a key and data, and the check of a whole method."""

from dpjax.audit.canaries import audit_canaries
from dpjax.audit.conformance import check_method
from dpjax.audit.given_pair import audit
from dpjax.audit.result import Audit
from dpjax.audit.searching.api import assert_no_violation, search

__all__ = ["Audit", "assert_no_violation", "audit", "audit_canaries", "check_method", "search"]
