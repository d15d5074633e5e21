"""Test a claim: an experiment, and a rule that turns its rows into a verdict."""

from dpjax.falsify.claim import Check, Claim, check, plot

__all__ = ["Check", "Claim", "check", "plot"]
