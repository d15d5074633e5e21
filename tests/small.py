"""Settings at which each experiment is quick, and the files that they name."""

from pathlib import Path

import numpy as np
import pandas as pd
from support import visits

SMALL = {
    "noisyhead_early_stopping": "N=100 T=5",
    "noisyhead_high_dim": "N=100",
    "noisyhead_low_dim": "N=100",
    "noisyhead_mnist": "N=500 T=5",
    "noisyhead_poisoning": "N=100 L=10 c=2 p=2",
    "noisyhead_table": "data=visits.csv task=patient target=pressure L=8",
    "noisyhead_panels": "panel=Males L=4",
    "noisyhead_transformer": "N=100 layers=1 attention=linear T=5",
    "noisyhead_utility": "N=100",
    "attention_file": "data=qkv.npz",
    "attention_intents": "data=labelled.csv text=null N=null M=null scale=1",
    "attention_llm": "L=128 layer=0 M=2",
    "attention_rates": "N=256 D=2",
    "attention_tree": "N=64",
    "memory_file": "data=bank.npy M=8",
    "memory_limit_law": "N=256 growth=0.5",
    "memory_mnist": "beta=0.1 T=3 M=8 epochs=1",
    "memory_mode_switch": "T=2",
    "memory_rates": "r=1 T=2 N=64",
    "memory_store": "N=200 M=4 modes=2 D=2",
    "memory_threshold": "N=64 kappa=1 T=2",
    "text_ablation": "embeddings={tiny} reader=extractive method=memory L=256 examples=1",
    "text_hotpotqa": "embeddings={tiny} data=questions.json examples=1",
    "text_niah": "embeddings={tiny} task=single L=256 examples=1",
    "text_policy": "warm_start=2 T=1 examples=4 batch=2",
    "text_privacy": "embeddings={tiny} L=64",
}


def methods_of(experiment):
    """All but `centroids`, which needs labels, and `causal`, which no experiment takes."""
    return [name for name in experiment.family.methods if name not in ("centroids", "causal")]


def write_inputs():
    rng = np.random.default_rng(0)
    visits().to_csv("visits.csv", index=False)
    np.savez("qkv.npz", Q=rng.random((4, 2)), K=rng.random((50, 2)), V=rng.random((50, 3)))
    labelled = pd.DataFrame(rng.normal(size=(60, 2)), columns=["k0", "k1"])
    labelled.assign(label=["a", "b"] * 30).to_csv("labelled.csv", index=False)
    np.save("bank.npy", rng.normal(size=(50, 2)))
    Path("questions.json").write_text(
        '{"context": "Ann is in Rome.", "input": "Where?", "answers": ["Rome"]}'
    )
