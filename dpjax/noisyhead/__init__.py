"""NoisyHead (arXiv 2504.16000): private pretraining of a linear attention head.

The privacy unit is one training prompt; for a table, one task.
"""

from dpjax.noisyhead.head import Head, load, predict, save
from dpjax.noisyhead.methods import METHODS, fit, mechanism
from dpjax.noisyhead.moments import refit
from dpjax.noisyhead.prompts import Features, Prompts, featurize
from dpjax.noisyhead.sampling import sample_features, sample_prompts
from dpjax.noisyhead.tables import fit_table, predict_table

__all__ = [
    "METHODS",
    "Features",
    "Head",
    "Prompts",
    "featurize",
    "fit",
    "fit_table",
    "load",
    "mechanism",
    "predict",
    "predict_table",
    "refit",
    "sample_features",
    "sample_prompts",
    "save",
]
