"""Sweeps: what you need to define an experiment. The command line runs it."""

from dpjax.sweep.experiment import Config, Experiment, Setup

__all__ = ["Config", "Experiment", "Setup"]
