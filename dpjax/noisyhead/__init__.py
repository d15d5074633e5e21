"""NoisyHead (arXiv 2504.16000): private pretraining of a linear attention head.

The privacy unit is one training prompt; for a table, one task.
"""

from dpjax.noisyhead.detail import as_prompts
from dpjax.noisyhead.distributions import TASKS
from dpjax.noisyhead.family import FAMILY, fit, mechanism
from dpjax.noisyhead.flax_model import train
from dpjax.noisyhead.head import Head, load, predict
from dpjax.noisyhead.network import Transformer
from dpjax.noisyhead.problem import Problem
from dpjax.noisyhead.prompts import Features, Prompts, featurize
from dpjax.noisyhead.sampling import sample_features, sample_prompts
from dpjax.noisyhead.slopes import Mixed
from dpjax.noisyhead.tables import fit_table, predict_table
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
