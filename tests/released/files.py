"""What is read back from the files that the first release wrote."""

import html
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from released import inputs
from released.record import columns, succeed

from dpjax import attention, lm, memory, noisyhead, text
from dpjax.privacy import seeded_key

SWEEPS = {
    "noisyhead_rates": "method=published,noisyhead N=32,64 L=8 D=2 T=3 epsilon=1",
    "attention_rates": "method=sketch,mean N=32 D=2 M=4 degree=1 epsilon=100,200",
    "memory_limit_law": "N=64 T=2 growth=1,0.5",
    "memory_mnist": "method=ratio,naive N=64 M=4 T=2 epsilon=16 beta=0.1,1 epochs=1",
    "memory_mode_switch": "method=naive,published N=64 T=2",
    "text_policy": "warm_start=2 T=1 L=6 examples=4 batch=1 group=2 micro_batch=3"
    " method=untrained,noisy",
    "private_mean": "--config-dir mine",
}
ASK = ["ask", "note.txt", "What is the code for the gate?", "--reader", "extractive"]
NOISE = ["--protect", "none", "--epsilon", "12", "--embeddings", "tiny"]


def set_up(tiny):
    """A user's working folder. The stored files name what is in it by relative paths."""
    shutil.copytree(Path(__file__).parent / "mine", "mine")
    Path("tiny").symlink_to(tiny)
    Path("note.txt").write_text(inputs.DOCUMENT)


def run_sweep(dpjax, name, out):
    shared = ["trials=2", "wandb.mode=disabled", f"out={out}"]
    succeed(dpjax, "run", f"experiment={name}", *SWEEPS[name].split(), *shared)


def read_release(path, tiny):
    family = path.stem.partition("-")[0]
    if family == "attention":
        return read_attention(path)
    if family == "memory":
        return read_retrieval(memory.load(path))
    if family == "text":
        made = text.load(path, text.load_vocabulary(tiny))
        return {name: getattr(made, name) for name in ("text", "method", "cap", "guarantee")}
    return read_head(noisyhead.load(path))


def read_attention(path):
    by_kind = {"attention-causal": inputs.K, "attention-heads": inputs.K[:4].reshape(1, 2, 2, 2)}
    release = attention.load(path)
    answers = attention.attend(release, by_kind.get(path.stem, inputs.Q))
    return {"answers": answers, "guarantee": release.guarantee}


def read_retrieval(made):
    names = ("trajectory", "answers", "r", "sums", "counts", "std", "method", "guarantee")
    said = {name: getattr(made, name) for name in names}
    return said | ({"error_bars": memory.error_bars(made)} if made.method == "ratio" else {})


def read_head(head):
    said = {"gamma": head.gamma, "gram": head.gram, "cross": head.cross}
    said |= {"guarantee": head.guarantee}
    if head.columns is not None:
        return said | {"predicted": noisyhead.predict_table(head, inputs.TABLE)[:8] - 120}
    if head.gram is not None:  # the changelog's recipe for what `refit` did
        values, vectors = np.linalg.eigh(head.gram)
        solved = vectors @ (vectors.T @ head.cross.ravel() / (np.maximum(values, 0) + 0.5))
        said["refitted"] = solved.reshape(head.cross.shape)
    prompts = noisyhead.sample_prompts(seeded_key(0), 32, 4, 2, 0.1)
    return said | {"predicted": noisyhead.predict(head, prompts)[:8]}


def read_report(dpjax, out):
    succeed(dpjax, "report", out, "--config-dir", "mine")
    page = Path(out, "report.html").read_text("utf-8")
    tables = {path.stem: path for path in sorted(Path(out).glob("tables/*.csv"))}
    tables |= {path.stem: path for path in sorted(Path(out).glob("*.csv"))}
    return {
        "figures": sorted(path.name for path in Path(out).glob("figures/*")),
        "titles": [html.unescape(title) for title in re.findall(r"<h2[^>]*>(.*?)</h2>", page)],
        "tables": {name: columns(pd.read_csv(path)) for name, path in tables.items()},
    }


def read_policy(folder):
    """The prompts that a reader with this policy sends, and the model's replies."""
    model = lm.Local(folder / "policy")
    vocabulary = text.load_vocabulary(folder / "embeddings")
    reader, question, chunk = text.ModelReader(model), "Ann", "Ben 120 Ann 121"
    with mock.patch.object(lm.Local, "reply", autospec=True, side_effect=lm.Local.reply) as reply:
        note = reader.update(question, reader.start(question), chunk)
        answer = reader.answer(question, note)
    return {
        "start": reader.start(question),
        "note": note,
        "answer": answer,
        "sent": [[*call.args[1:], *call.kwargs.values()] for call in reply.call_args_list],
        "tokens": vocabulary.encode(chunk),
        "fingerprint": vocabulary.fingerprint,
    }


class Listener:
    """A reader that remembers every chunk, and is interrupted after `patience` of them."""

    name = "listener"

    def __init__(self, patience):
        self.patience = patience

    def start(self, question):
        return []

    def update(self, question, memory, chunk):
        if not self.patience:
            raise InterruptedError
        self.patience -= 1
        return [*memory, chunk]

    def answer(self, question, memory):
        return "".join(memory)


def read_in_three(release, journal, patience):
    chunk = -(-len(release.tokens) // 3)
    return text.read(release, "What?", Listener(patience), chunk=chunk, journal=journal)


def judge(dpjax, out):
    """The folder's verdicts by claim, after a user's claim has been added."""
    words = ["--config-dir", "mine", "mean.rate", f"out={out}", "wandb.mode=disabled"]
    succeed(dpjax, "falsify", *words)
    return by_claim(Path(out, "verdicts.json"))


def by_claim(path):
    return {entry["claim"]: entry for entry in json.loads(path.read_bytes())}


def audit(dpjax):
    """audit.json by pair of neighbours. Rounding can move a count, so those are only named."""
    succeed(dpjax, "audit", "noisyhead.noisyhead", "--runs", "2000", "--out", "audit")
    content = json.loads(Path("audit/audit.json").read_bytes())
    kept = ("verdict", "epsilon", "delta", "confidence", "gaussian")
    return content | {
        "audits": {
            each["neighbours"]: {key: each[key] if key in kept else "present" for key in each}
            for each in content["audits"]
        }
    }
