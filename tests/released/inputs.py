"""Small inputs. They come from RandomState, whose draws NumPy promises never to change."""

import numpy as np
import pandas as pd

_rng = np.random.RandomState(0)
Q, K = np.float32(_rng.uniform(size=(3, 2))), np.float32(_rng.uniform(size=(16, 2)))
V = np.float32(_rng.uniform(-1, 1, (16, 2)))
BANK, QUERIES = np.float32(_rng.normal(size=(64, 2))), np.float32(_rng.normal(size=(4, 2)) / 2)

_task, _x = np.repeat(np.arange(20), 4), _rng.normal(size=(80, 2))
_y = np.sum(_x * _rng.normal(size=(20, 2))[_task], axis=1)
TABLE = pd.DataFrame(
    {"patient": [f"p{i}" for i in _task]}
    | {"age": 50 + 10 * _x[:, 0], "dose": _x[:, 1], "pressure": 120 + 5 * _y}
).round(2)

DOCUMENT = "The lamp is lit. The code for the gate is 4711. Ann keeps the key."
