"""Guarantees, calibration, noise, clipping and keys: what every mechanism is built from."""

from dpjax.privacy.accounting import gaussian_epsilon, gaussian_multiplier
from dpjax.privacy.clipping import clip_norm, clip_value
from dpjax.privacy.dpsgd import dpsgd
from dpjax.privacy.family import Family, Method, Neighbours
from dpjax.privacy.guarantee import Guarantee, compose
from dpjax.privacy.ledger import charge
from dpjax.privacy.mechanism import Mechanism, calibrate
from dpjax.privacy.noise import add_gaussian_noise, add_laplace_noise, noisy_sum
from dpjax.privacy.own_files import load
from dpjax.privacy.release import OwnRelease, Release, save
from dpjax.privacy.secure_keys import fresh_key, seeded_key
from dpjax.privacy.store_witness import store_address

__all__ = [
    "Family",
    "Guarantee",
    "Mechanism",
    "Method",
    "Neighbours",
    "OwnRelease",
    "Release",
    "add_gaussian_noise",
    "add_laplace_noise",
    "calibrate",
    "charge",
    "clip_norm",
    "clip_value",
    "compose",
    "dpsgd",
    "fresh_key",
    "gaussian_epsilon",
    "gaussian_multiplier",
    "load",
    "noisy_sum",
    "save",
    "seeded_key",
    "store_address",
]
