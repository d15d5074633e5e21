"""The high-dimensional setting with a tenth of its step, so that risk can be followed over T."""

import functools

from dpjax.experiments import noisyhead_high_dim
from dpjax.experiments.noisyhead_synthetic import risk_experiment

experiment = risk_experiment(functools.partial(noisyhead_high_dim.prepare, step_factor=0.01))
