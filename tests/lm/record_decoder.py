"""Record the logits that transformers gives for tiny random decoders, for test_decoder_kinds.py.

    PYTHONPATH=tests PYTHON tests/lm/record_decoder.py

PYTHON is an interpreter that has torch and transformers, which dpjax does not need.
"""

import tempfile
from pathlib import Path

import numpy as np
from tiny_decoders import CONFIGS, PLACES, TOKENS, write_decoder

if __name__ == "__main__":
    import torch
    import transformers

    found = {}
    for kind in CONFIGS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            write_decoder(Path(folder), kind)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            found[kind] = model.eval()(torch.from_numpy(TOKENS[None])).logits[0, PLACES].numpy()
    np.savez_compressed(Path(__file__).with_name("decoder_reference.npz"), **found)
