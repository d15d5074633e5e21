"""The noise of `dpjax sanitize` and `dpjax ask`: a saved draw, or a new one in the ledger.

`ask` keeps its draws in the state folder, so that it need not draw again. At a useful epsilon a
draw is mostly the clean text. So it is sealed under a key that comes from that text, and is
unreadable once the document is gone.
"""

import argparse
import contextlib
import dataclasses
import hmac
import logging
import math
import secrets
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpjax import text
from dpjax.errors import InputError, positive, unknown
from dpjax.io.atomic import check_writable
from dpjax.io.progress import progress_bar
from dpjax.io.sealed import SUFFIX, read_sealed, write_sealed
from dpjax.privacy import fresh_key
from dpjax.privacy.guarantee import Guarantee, as_json
from dpjax.privacy.ledger import (
    Cost,
    Draw,
    Ledger,
    Origin,
    charged,
    check_room,
    open_ledger,
    origin_of,
    record,
    set_budget,
    state_folder,
)
from dpjax.sweep import devices
from dpjax.text.family import release_by
from dpjax.text.reading import seal_old_journals
from dpjax.text.vocabulary import typical_distance

log = logging.getLogger("dpjax")

_OLD_DRAWS = "[0-9a-f]" * 16 + ".safetensors"  # as dpjax 0.1.0 left them, unsealed


class _Noise(NamedTuple):
    """The noise that the flags ask for. None leaves a setting to a saved release."""

    method: str
    epsilon: float | None
    cap: float | None


def adds_noise(args: argparse.Namespace) -> bool:
    """Return whether the flags ask for noise: a new draw, or a saved one."""
    if args.epsilon is not None:
        return bool(args.epsilon != math.inf)
    return args.keep is not None or bool(args.release and args.release.exists())


def check_noise(args: argparse.Namespace) -> None:
    """Record the budget, which holds whatever follows, and then refuse flags that do not fit."""
    set_budget(origin_of(args.file, args.dataset, is_text=True), args.budget)
    if (
        args.mechanism is not None
        and ":" not in args.mechanism
        and args.mechanism not in text.FAMILY.methods
    ):
        raise unknown("mechanism", args.mechanism, text.FAMILY.methods)
    if not adds_noise(args):
        for flag in ("mechanism", "cap", "release"):
            if getattr(args, flag) is not None:
                raise InputError(f"--{flag} is for noise; give a finite --epsilon, or --keep")
    elif args.epsilon is not None:
        positive("epsilon", args.epsilon)
    if args.release and not args.release.exists():
        check_writable(args.release)
    devices.configure(cpu_devices=1)


def charge_plain_text(args: argparse.Namespace, document: str, replaced: bool) -> text.Vocabulary:
    """Record that a text goes out without noise. A data set with a budget refuses that."""
    vocabulary = text.load_vocabulary(*filter(None, [args.embeddings]))
    tokens = vocabulary.encode(document)
    origin, cost = _origin(args, tokens), Cost("text", "stand-ins" if replaced else "none", None)
    with open_ledger() as ledger:
        KeptDraws(ledger, tokens, vocabulary).seal_old()
        check_room(ledger, origin, cost)
    if not args.dry_run:
        record(origin, cost)
    if replaced:
        log.info("There is no noise, and no guarantee: all but those spans is sent as it is.")
    else:
        log.warning("There are no stand-ins and no noise: the whole text is sent as it is.")
    return vocabulary


def _origin(args: argparse.Namespace, tokens: np.ndarray) -> Origin:
    """Identify a text by its tokens too, which the same text in another format shares."""
    origin = origin_of(args.file, args.dataset, is_text=True)
    contents = (*origin.contents, np.asarray(tokens, "<i4").tobytes())
    origin = dataclasses.replace(origin, contents=contents)
    set_budget(origin, args.budget)
    return origin


def noisy_text(
    args: argparse.Namespace, document: str, remember: bool
) -> tuple[np.ndarray, text.Release]:
    """Return the clean tokens and their release: a saved one if there is one, or a new one."""
    path = args.release
    vocabulary = text.load_vocabulary(args.embeddings) if args.embeddings else None
    saved = text.load(path, vocabulary) if path and path.exists() else None
    vocabulary = saved.vocabulary if saved else vocabulary or text.load_vocabulary()
    if not len(tokens := vocabulary.encode(document)):
        raise InputError(f"{vocabulary.name} has no token for anything in {args.file}")
    method = args.mechanism or (saved.method if saved else next(iter(text.FAMILY.methods)))
    epsilon, cap = args.epsilon, args.cap
    if args.keep is not None:
        epsilon = text.epsilon_for(args.keep, vocabulary, method=method, cap=cap)
    if saved is None:
        built = text.mechanism(method, embeddings=vocabulary, epsilon=epsilon, cap=cap)
        if built.guarantee != text.Problem(table=vocabulary, epsilon=epsilon).guarantee:
            raise InputError(f"{method} must state problem.guarantee, and states {built.guarantee}")
        cap = built.settings.get("cap")
    noise, origin = _Noise(method, epsilon, cap), _origin(args, tokens)

    with open_ledger() as ledger:
        kept = KeptDraws(ledger, tokens, vocabulary)
        kept.seal_old()
        if path is None and remember:
            path = kept.path_for(noise)
            saved = kept.load(path) if path.exists() else None
        if saved:
            _check_saved(path, saved, tokens, noise, ledger)
            _charge_if_unknown(saved, origin, ledger)
            log.info("Using the noisy text saved in %s, which costs no more privacy.", path)
            return tokens, saved
        assert built.guarantee is not None
        cost = Cost("text", method, built.guarantee)
        check_room(ledger, origin, cost)
        with progress_bar("perturbing", len(tokens), "tokens") as advance:
            release = release_by(built, method, fresh_key(), tokens, vocabulary, advance)
        digests = ledger.digest(tokens), ledger.digest(release.tokens), vocabulary.fingerprint
        draw = Draw(*digests, path=path and str(path.absolute()), **noise._asdict())
        with charged(ledger, origin, cost, path, draw):
            if path:
                kept.save(path, release)
                log.info("This is a new draw, which spends epsilon. It is saved in %s.", path)
    if earlier := kept.draws:
        total = epsilon + sum(draw.epsilon for draw in earlier)
        log.warning(
            "This is draw %d of this text. If all are sent, epsilon is %g.", len(earlier) + 1, total
        )
    return tokens, release


def _check_saved(
    path: Path, saved: text.Release, tokens: np.ndarray, noise: _Noise, ledger: Ledger
) -> None:
    """Refuse a saved release of another text, which only the ledger can tell, or other noise."""
    if saved.guarantee is None:
        raise InputError(f"{path} was made with a seeded key; choose another --release")
    digest = ledger.digest(saved.tokens)
    sources = {draw.document for draw in ledger.draws if draw.release == digest}
    if len(saved.tokens) != len(tokens) or (sources and ledger.digest(tokens) not in sources):
        raise InputError(f"{path} was made from another text; choose another --release")
    asked = noise._replace(method=Path(noise.method).name)  # a release holds no folder
    found = _Noise(Path(saved.method).name, saved.guarantee.epsilon, saved.cap)
    for name, wanted, value in zip(_Noise._fields, asked, found, strict=True):
        if wanted not in (None, value):
            raise InputError(f"{path} was made with {name}={value}; choose another --release")
    if not sources:
        log.warning("There is no record here that %s was made from this very text.", path)


def _charge_if_unknown(saved: text.Release, origin: Origin, ledger: Ledger) -> None:
    """Charge a release that was drawn in Python or on another machine, when it is first used."""
    digest = ledger.digest(saved.tokens)
    if any(draw.release == digest for draw in ledger.draws):
        return
    # Marked, since a draw that changed no token must not pass for a charge to the clean text.
    content = b"drawn elsewhere\0" + np.asarray(saved.tokens, "<i4").tobytes()
    if not any(ledger.digest(content) in charge.digests for charge in ledger.charges):
        origin = dataclasses.replace(origin, contents=(*origin.contents, content))
        with charged(ledger, origin, Cost("text", saved.method, saved.guarantee)):
            log.info("The saved noisy text is new to the ledger, and is charged now.")


def explain_noise(release: text.Release, unchanged: np.ndarray, replaced: bool) -> None:
    """Print the guarantee of what is sent. `unchanged` has a flag for each token that got noise."""
    assert release.guarantee is not None
    epsilon, kept = release.guarantee.epsilon, unchanged.sum() / max(len(unchanged), 1)
    usual = min(typical_distance(release.vocabulary.table), release.cap or math.inf)
    log.info(
        "Guarantee: %s (%s, %s). Changing a token to one at distance d changes the chance of any "
        "output by at most a factor e^(%g*d); for two unrelated tokens that is about e^%.0f. The "
        "length and the question are not hidden.",
        *(release.guarantee, release.method, release.vocabulary.name, epsilon, epsilon * usual),
    )
    if release.guarantee.delta:
        log.info(
            "This older draw has a delta, which can make that bound empty; a new one has none."
        )
    if replaced:
        log.info(
            "It covers only the text outside the stand-ins. Where they stand, and their kinds, "
            "come from the clean text and get no noise."
        )
    log.info(
        "%.1f%% of the %s tokens%s are sent unchanged.%s",
        100 * kept,
        f"{len(unchanged):,}",
        " outside them" if replaced else "",
        " A reader can still make out most of the text." if kept > 0.5 else "",
    )


class KeptDraws:
    """The draws of one text, which the ledger knows by their paths."""

    def __init__(self, ledger: Ledger, tokens: np.ndarray, vocabulary: text.Vocabulary) -> None:
        # Not keyed by the secret itself, since the ledger holds that digest of the tokens.
        sealing = hmac.digest(ledger.secret.encode(), b"sealed draws", "sha256")
        self._key = hmac.digest(sealing, np.asarray(tokens, "<i4").tobytes(), "sha256")
        self._vocabulary = vocabulary
        mine = ledger.digest(tokens), vocabulary.fingerprint
        self.draws = [draw for draw in ledger.draws if (draw.document, draw.embeddings) == mine]
        self._latest = {draw.path: draw for draw in ledger.draws}  # a name may have been used again

    def path_for(self, noise: _Noise) -> Path:
        """Return the path of a draw of this text with that noise, or else an unused path."""
        for path, draw in self._latest.items():
            if path and draw in self.draws and (draw.method, draw.epsilon, draw.cap) == noise:
                sealed = state_folder() / Path(path).with_suffix(SUFFIX).name  # since it was drawn
                if found := next(filter(Path.exists, [sealed, Path(path)]), None):
                    return found
        return state_folder() / f"{secrets.token_hex(8)}{SUFFIX}"

    def save(self, path: Path, release: text.Release) -> None:
        """Write a draw, sealed unless it goes to a file that the user named."""
        if not _is_sealed(path):
            text.save(path, release)
            return
        assert release.guarantee is not None
        facts = {"method": release.method, "cap": release.cap, "noise": release.noise}
        drawn = {"tokens": release.tokens.tolist(), "guarantee": as_json(release.guarantee)}
        write_sealed(path, self._key, facts | drawn)

    def load(self, path: Path) -> text.Release:
        """Return the draw that `save` wrote."""
        if not _is_sealed(path):
            return text.load(path, self._vocabulary)
        try:
            saved = read_sealed(path, self._key)
        except InputError as error:
            raise InputError(f"{error}; delete it to draw again, which spends epsilon") from None
        tokens, guarantee = np.array(saved.pop("tokens"), np.int32), saved.pop("guarantee")
        return text.Release(tokens, self._vocabulary, guarantee=Guarantee(**guarantee), **saved)

    def seal_old(self) -> None:
        """Seal the draws of this text that an earlier version left, and all of its journals."""
        folder = state_folder()
        seal_old_journals(folder)
        names = {Path(draw.path).name for draw in self.draws if draw.path}
        for old in folder.glob(_OLD_DRAWS):
            if old.name in names:
                with contextlib.suppress(InputError):  # a damaged one is refused where it is used
                    self.save(old.with_suffix(SUFFIX), self.load(old))
                    old.unlink()
        if left := len(list(folder.glob(_OLD_DRAWS))):
            log.warning(
                "%s holds readable draws of other documents (%d), from an earlier version. Each is "
                "sealed when its document is next used. Or delete the .safetensors files there, "
                "after which asking about those documents spends epsilon again.",
                *(folder, left),
            )


def _is_sealed(path: Path) -> bool:
    """Return whether a path is that of a draw that `ask` keeps."""
    return path.suffix == SUFFIX and path.parent == state_folder()
