"""Compare `dpjax ask` with one plain prompt that has the same stand-ins, on a llama.cpp server.

    python scripts/compare_answers.py SQUAD_FILE [--questions N] [--model NAME]

SQUAD_FILE is in SQuAD's format, and may be gzipped. Each question is about its own short paragraph.
"""

import argparse
import contextlib
import io
import json
import os
import random
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import llama_server
import numpy as np
import openai

from dpjax import cli, text
from dpjax.io.documents import read_text

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_WORDS = 75  # in a paragraph
REPLY_TOKENS = 64


class Question(NamedTuple):
    paragraph: str
    text: str
    answers: list[str]


def choose_questions(path: Path, count: int) -> list[Question]:
    """Return one random question for each of `count` random short paragraphs."""
    rng, articles = random.Random(0), json.loads(read_text(path))["data"]
    paragraphs = [each for article in articles for each in article["paragraphs"]]
    short = [each for each in paragraphs if len(each["context"].split()) <= MOST_WORDS]
    questions = []
    for paragraph in rng.sample(short, count):
        asked = rng.choice(paragraph["qas"])
        answers = [answer["text"] for answer in asked["answers"]]
        questions.append(Question(paragraph["context"], asked["question"], answers))
    return questions


def ask(url: str, question: Question, folder: Path) -> tuple[str, text.Protected]:
    """Run the command, and return its answer and the stand-ins that it drew.

    A command that fails prints no answer, and so counts as wrong.
    """
    drawn, protect = [], text.protect

    def protect_and_keep(*args: object, **options: object) -> text.Protected:
        drawn.append(protect(*args, **options))
        return drawn[-1]

    document = folder / "paragraph.txt"
    document.write_text(question.paragraph, "utf-8")
    flags = ["--server", url, "--model", "model", "--answer-tokens", str(REPLY_TOKENS)]
    with (
        mock.patch.object(text, "protect", protect_and_keep),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        cli.main(["ask", str(document), question.text, *flags])
    return printed.getvalue().strip(), drawn[-1]


def ask_plainly(url: str, hidden: text.Protected) -> str:
    """Return the restored answer to one greedy prompt, sent without any of dpjax's client."""
    prompt = f"Document:\n{hidden.text}\n\nQuestion: {hidden.question}\nAnswer briefly."
    response = openai.OpenAI(base_url=url, api_key="none").chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": prompt}],
        temperature=0,
        max_tokens=REPLY_TOKENS,
    )
    return hidden.restore(response.choices[0].message.content or "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    questions, scores = choose_questions(args.file, args.questions), []
    with (
        tempfile.TemporaryDirectory() as folder,
        llama_server.serving(args.model, context=1024, threads=args.threads) as url,
    ):
        os.environ["XDG_STATE_HOME"] = folder  # so that the user's ledger is not charged
        for question in questions:
            ours, hidden = ask(url, question, Path(folder))
            plain = ask_plainly(url, hidden)
            scores.append([text.score(answer, question.answers) for answer in (ours, plain)])
            print(
                json.dumps({"gold": question.answers[0], "ask": ours, "plain": plain}), flush=True
            )
    right = np.array([[score.sub_em for score in pair] for pair in scores], bool)
    f1 = np.mean([[score.f1 for score in pair] for pair in scores], axis=0)
    for i, name in enumerate(("ask", "plain prompt")):
        alone = np.sum(right[:, i] & ~right[:, 1 - i])
        print(f"{name}: {right[:, i].sum()} of {len(right)} right, {alone} alone; F1 {f1[i]:.2f}")


if __name__ == "__main__":
    main()
