"""The noisy texts that `dpjax ask` keeps in the state folder, so that it need not draw again.

At a useful epsilon a draw is mostly the clean text. So it is sealed under a key that comes from
that text, and is unreadable once the document is gone.
"""

import contextlib
import hmac
import logging
import secrets
from pathlib import Path

import numpy as np

from dpjax import text
from dpjax.errors import InputError
from dpjax.io.sealed import SUFFIX, read_sealed, write_sealed
from dpjax.privacy.guarantee import Guarantee, as_json
from dpjax.privacy.ledger import Ledger, state_folder
from dpjax.text.reading import seal_old_journals

log = logging.getLogger("dpjax")

_OLD_DRAWS = "[0-9a-f]" * 16 + ".safetensors"  # as dpjax 0.1.0 left them, unsealed


class KeptDraws:
    """The draws of one text, which the ledger knows by their paths."""

    def __init__(self, ledger: Ledger, tokens: np.ndarray, vocabulary: text.Vocabulary) -> None:
        # Not keyed by the secret itself, since the ledger holds that digest of the tokens.
        sealing = hmac.digest(ledger.secret.encode(), b"sealed draws", "sha256")
        self._key = hmac.digest(sealing, np.asarray(tokens, "<i4").tobytes(), "sha256")
        self._vocabulary = vocabulary
        mine = ledger.digest(tokens), vocabulary.fingerprint
        self._draws = [draw for draw in ledger.draws if (draw.document, draw.embeddings) == mine]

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
        names = {Path(draw.path).name for draw in self._draws if draw.path}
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


def new_path() -> Path:
    """Return an unused path for a sealed draw."""
    return state_folder() / f"{secrets.token_hex(8)}{SUFFIX}"


def locate(recorded: str) -> Path:
    """Return where the draw that the ledger recorded is now: it may have been sealed since."""
    sealed = state_folder() / Path(recorded).with_suffix(SUFFIX).name
    return sealed if sealed.exists() else Path(recorded)


def _is_sealed(path: Path) -> bool:
    return path.suffix == SUFFIX and path.parent == state_folder()
