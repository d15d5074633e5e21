"""A sweep's folder: one Parquet file for each point, which only ever grows by whole trials."""

import dataclasses
import json
import logging
import os
import tempfile
import time
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dpjax.errors import InputError
from dpjax.io.arrays import npz_bytes
from dpjax.io.atomic import DRAFTS, write_atomic

log = logging.getLogger("dpjax")


FORMAT = 1
_MANIFEST, _FOUND = "sweep.json", "search.json"
_DERIVED = ("report.html", "summary.csv", "summary.json", "slopes.csv", "figures", "tables")
# Glob patterns for the places that are written through, or whose content goes into a page.
REPORT_FILES = ("figures", "figures/*", "tables", "paper", "failures.log")
_RUN_FILES = (
    *REPORT_FILES,
    *(".lock", "points", "arrays", "stale", "launcher", "search"),
    *("work", "work/**/*", "wandb", "wandb/*"),
)
_HASHES = ("inputs", "sources")
_DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


@dataclasses.dataclass(frozen=True)
class Scan:
    """What a folder holds for the current code and inputs."""

    trials: dict[str, int]  # by point
    stale: list[str]
    damaged: list[str]
    headers: dict[str, dict[str, Any]]  # of the points that have trials


class Store:
    """A sweep's folder. Processes may share it, since every change is made under its lock."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.lock = filelock.FileLock(out / ".lock")

    def manifest(self) -> dict[str, Any] | None:
        """Return the folder's description, or None if no sweep has used it."""
        path = self.out / _MANIFEST
        if not path.exists():
            return None
        try:
            manifest = json.loads(path.read_bytes())
            self._check_format(manifest["format"])
            return {"experiment": manifest["experiment"], "code": manifest["code"]} | manifest
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise InputError(f"{path} is damaged; delete it and run the sweep again") from None

    def check_folder(self, experiment: str, search: str | None = None) -> None:
        """Refuse a folder where writing would destroy or mix something."""
        existing = next(path for path in (self.out, *self.out.absolute().parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"out={self.out}: {existing} is a file, not a folder")
        manifest = self.manifest()
        if manifest and manifest["experiment"] != experiment:
            raise InputError(f"{self.out} holds {manifest['experiment']}; choose another out")
        if manifest and (made_by := manifest.get("search")) != search:
            raise InputError(
                f"{self.out} is a folder of dpjax {made_by or 'run'}; choose another out"
            )
        if manifest is None and not Path(self.lock.lock_file).exists():
            for name in ("points", "arrays", "work", *_DERIVED):
                if (self.out / name).exists():
                    raise InputError(
                        f"{self.out} has a {name} that is not ours; choose another out"
                    )

    def check_links(self, patterns: Iterable[str] = _RUN_FILES) -> None:
        """Refuse a link that leads out of the folder, which may be someone else's."""
        inside = os.path.realpath(self.out)
        for pattern in patterns:
            # A glob without a wildcard would skip a link whose target does not exist yet.
            for path in self.out.glob(pattern) if "*" in pattern else [self.out / pattern]:
                if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(inside):
                    raise InputError(
                        f"{path} is a link that leads out of {self.out}; "
                        "remove it, or put a copy in its place"
                    )

    def found(self) -> dict[str, Any] | None:
        """Return what `tune` or `solve` found, less any answer whose point has gone stale."""
        path = self.out / _FOUND
        if not path.exists():
            return None
        try:
            found, ids = json.loads(path.read_bytes()), set(self.ids())
            self._check_format(found["format"])
            return dict(found, answers=[a for a in found["answers"] if a["point"] in ids])
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise InputError(f"{path} is damaged; delete it and run the search again") from None

    def save_found(self, found: Mapping[str, Any], outdated: Collection[str] = ()) -> None:
        """Store a search's answers, and set aside the points that are `outdated`."""
        with self.lock:
            content = json.dumps({"format": FORMAT, **found}, indent=1, default=str)
            write_atomic(self.out / _FOUND, content.encode())
            if outdated:
                self._set_aside(outdated)

    def ids(self) -> list[str]:
        """Return the ids of the stored points."""
        return sorted(path.stem for path in self.out.glob("points/[!._]*.parquet"))

    def read(self, point: str) -> tuple[pa.Table, dict[str, Any]] | None:
        """Return a point's rows and header, or None if they are absent, damaged or a copy."""
        try:
            content = self._rows_path(point).read_bytes()
            file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
            header = json.loads((file.schema_arrow.metadata or {})[b"dpjax"])
            self._check_format(header["format"])
            return (file.read(use_threads=False), header) if header["id"] == point else None
        except (InputError, PermissionError):
            raise
        except _DAMAGE:
            return None

    def count(self, point: str) -> int:
        """Return how many trials a point has, from its file's footer alone."""
        try:
            return int(pq.read_metadata(self._rows_path(point)).num_rows)
        except _DAMAGE:
            return 0

    def arrays(self, point: str, trials: int) -> dict[str, np.ndarray]:
        """Return a point's arrays, cut to `trials`: they are written before the rows."""
        if not trials or not self._arrays_path(point).exists():
            return {}
        with np.load(self._arrays_path(point), allow_pickle=False) as archive:
            return {name: archive[name][:trials] for name in archive}

    def work_path(self, point: str) -> Path:
        return self.out / "work" / point

    def new_folder(self, parent: str) -> Path:
        """Make an empty folder under `parent`, with the time in its name."""
        (self.out / parent).mkdir(exist_ok=True)
        stamp = time.strftime("%Y%m%d-%H%M%S-")
        folder = Path(tempfile.mkdtemp(prefix=stamp, dir=self.out / parent))
        folder.chmod(folder.parent.stat().st_mode)
        return self.out / parent / folder.name

    def scan(self, current: Mapping[str, Any]) -> Scan:
        """Sort the stored points by the `current` hashes: `code`, `inputs` and `sources`."""
        scan = Scan({}, [], [], {})
        for point in self.ids():
            stored = self.read(point)
            if stored is None or not self._has_arrays(stored[1]):
                scan.damaged.append(point)
            elif _is_stale(stored[1], current):
                scan.stale.append(point)
            else:
                scan.trials[point] = stored[0].num_rows
                scan.headers[point] = stored[1]
        return scan

    def open(self, manifest: dict[str, Any]) -> Scan:
        """Set stale and damaged points aside, and record this run."""
        self.out.mkdir(parents=True, exist_ok=True)
        with self.lock:
            self.check_folder(manifest["experiment"], manifest.get("search"))
            before = self.manifest() or {"code": None}
            scan = self.scan(manifest)
            for draft in [*self.out.glob(f"points/{DRAFTS}"), *self.out.glob(f"arrays/{DRAFTS}")]:
                draft.unlink()
            if scan.stale:
                folder = self.set_aside(scan.stale)
                log.warning(
                    "code or input changed: %d old points moved to %s", len(scan.stale), folder
                )
            if scan.damaged:
                names = ", ".join(self._rows_path(point).name for point in scan.damaged)
                log.warning(
                    "damaged or copied, and moved to %s: %s", self._set_aside(scan.damaged), names
                )
            if before["code"] == manifest["code"]:
                commands = (before["commands"] if scan.trials else []) + manifest["commands"]
                manifest = manifest | {"commands": list(dict.fromkeys(commands))}
                manifest |= {part: before.get(part, {}) | manifest[part] for part in _HASHES}
            content = json.dumps({"format": FORMAT} | manifest, indent=1)
            write_atomic(self.out / _MANIFEST, content.encode())
        return scan

    def set_aside(self, points: Collection[str]) -> Path:
        """Move these points and all that was made from them to a new folder under `stale`."""
        with self.lock:
            folder = self._set_aside(points, _DERIVED)
            if found := self.found():  # less the answers of those points
                write_atomic(folder / _FOUND, (self.out / _FOUND).read_bytes())
                self.save_found(found)
        return folder

    def append(self, header: dict[str, Any], rows: pa.Table, arrays: dict[str, np.ndarray]) -> None:
        """Add consecutive trials to a point, less any that another process has added."""
        point, first = header["id"], rows["trial"][0].as_py()
        with self.lock:
            manifest = self.manifest()
            if manifest is None or _is_stale(header, manifest):
                raise OSError(f"a run with other code or input has taken over {self.out}")
            stored = self.read(point)
            have = stored[0].num_rows if stored else 0
            if have < first:
                raise OSError(f"{self._rows_path(point)} lost rows during the run; run it again")
            if have >= first + rows.num_rows:
                return
            rows = rows.slice(have - first)
            new = {name: array[have - first :] for name, array in arrays.items()}
            if any(map(len, new.values())):
                old = self.arrays(point, have)
                joined = {k: np.concatenate([old.get(k, v[:0]), v]) for k, v in new.items()}
                write_atomic(self._arrays_path(point), npz_bytes(joined))
            if stored:
                rows = pa.concat_tables([stored[0], rows])
            has_arrays = self._arrays_path(point).exists()
            text = json.dumps({"format": FORMAT, "arrays": has_arrays} | header)
            sink = pa.BufferOutputStream()
            pq.write_table(
                rows.replace_schema_metadata({"dpjax": text}), sink, write_page_checksum=True
            )
            write_atomic(self._rows_path(point), sink.getvalue().to_pybytes())

    def _has_arrays(self, header: Mapping[str, Any]) -> bool:
        try:
            return not header["arrays"] or bool(self.arrays(header["id"], 1))
        except _DAMAGE:
            return False

    def _set_aside(self, points: Collection[str], names: Collection[str] = ()) -> Path:
        folder = self.new_folder("stale")
        places = (self._rows_path, self._arrays_path, self.work_path)
        paths = [place(point) for point in points for place in places]
        for path in filter(Path.exists, [*(self.out / name for name in names), *paths]):
            target = folder / path.relative_to(self.out)
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        if (self.out / _MANIFEST).exists():
            write_atomic(folder / _MANIFEST, (self.out / _MANIFEST).read_bytes())
        return folder

    def _check_format(self, version: int) -> None:
        if version > FORMAT:
            raise InputError(f"{self.out} has the newer format {version}; upgrade dpjax")

    def _rows_path(self, point: str) -> Path:
        return self.out / "points" / f"{point}.parquet"

    def _arrays_path(self, point: str) -> Path:
        return self.out / "arrays" / f"{point}.npz"


def _is_stale(header: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Return whether a point was made with other code or input than the current."""
    return header["code"] != current["code"] or any(
        current.get(part, {}).get(name, digest) != digest
        for part in _HASHES
        for name, digest in header.get(part, {}).items()
    )
