"""Telling a mechanism which part of `(bank, queries)` is private."""

import dataclasses

from dpjax.privacy import Mechanism


def with_public_queries(mechanism: Mechanism) -> Mechanism:
    """Return the mechanism, with the bank alone as its private data."""
    return dataclasses.replace(mechanism, private=lambda data: data[0])
