"""NoisyHead (arXiv 2504.16000): private pretraining of a linear attention head.

The privacy unit is one training prompt; for a table, one task.
"""

from dpjax.noisyhead.family import FAMILY, fit, load, mechanism, predict
from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import Features, Head, Prompts, as_prompts, featurize
from dpjax.noisyhead.shared_slope import Mixed
from dpjax.noisyhead.synthetic import TASKS, sample_features, sample_prompts
from dpjax.noisyhead.tables import fit_table, predict_table
from dpjax.noisyhead.training import train
from dpjax.noisyhead.transformer import Transformer
from dpjax.privacy import save

__all__ = [
    "FAMILY",
    "TASKS",
    "Features",
    "Head",
    "Mixed",
    "Problem",
    "Prompts",
    "Transformer",
    "as_prompts",
    "featurize",
    "fit",
    "fit_table",
    "load",
    "mechanism",
    "predict",
    "predict_table",
    "sample_features",
    "sample_prompts",
    "save",
    "train",
]
