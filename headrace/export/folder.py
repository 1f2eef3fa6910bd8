"""The export format, which docs/export.md describes, and replacing one export with another."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import headrace
from headrace.errors import HeadraceError, first_line
from headrace.export.machine import processor_features
from headrace.export.runtimes import CANDIDATES, ONNX_FILES
from headrace.export.scratch import locked
from headrace.files import sync, user_path

EXPORT_VERSION = 3
FIRST_VERSIONS = {"label_statistics": 3, "multi_label": 2, "batch_size": 2}
"""An export is written in the oldest version that has all of its facts."""
MANIFEST, REPORT, SCRIPT = "export.json", "report.json", "predict.py"
STAGING_PREFIX, PREVIOUS = ".headrace-partial-", ".headrace-previous"


def is_export(path: str | Path) -> bool:
    return os.path.isfile(intact_copy(user_path(path)) / MANIFEST)


def intact_copy(folder: Path) -> Path:
    """The folder itself; or the export that was being replaced there when a kill came."""
    is_cut = not os.path.isfile(folder / MANIFEST) and os.path.isfile(folder / PREVIOUS / MANIFEST)
    return folder / PREVIOUS if is_cut else folder


def present(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (folder / name).is_file()]


def finish(
    folder: Path,
    report: dict[str, Any],
    inputs: Sequence[dict[str, Any]],
    layout: Any,
    facts: dict[str, Any],
) -> None:
    """Remove the losers' files, and describe the rest."""
    chosen = CANDIDATES[report["chosen"]]
    is_wrong = report["model_onnx"]["status"] == "rejected"
    portable = () if is_wrong else (*ONNX_FILES, SCRIPT)
    kept = present(folder, dict.fromkeys([*portable, *chosen.files]))
    for file in folder.iterdir():
        if file.name not in kept and file.is_file():
            file.unlink()
    _write_json(folder / REPORT, report)
    manifest = {
        "format_version": max(
            (v for key, v in FIRST_VERSIONS.items() if facts.get(key)), default=1
        ),
        "headrace_version": headrace.__version__,
        "chosen": chosen.name,
        "files": {name: _digest(folder / name) for name in (*kept, REPORT)},
        "processor_features": processor_features() if chosen.native else "",
        "inputs": inputs,
        "outputs": layout,
        **facts,
    }
    _write_json(folder / MANIFEST, manifest)


def read_manifest(folder: Path) -> dict[str, Any]:
    if not is_export(folder):
        problem = f"has no {MANIFEST}" if os.path.exists(folder) else "does not exist"
        raise HeadraceError(
            f"{folder} {problem}. Give a folder that `headrace export` or `save` wrote."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > EXPORT_VERSION:
            raise HeadraceError(
                f"{folder} has export format {manifest['format_version']}, and this Headrace "
                f"reads up to {EXPORT_VERSION}. Upgrade Headrace."
            )
        is_complete = {"chosen", "processor_features", "inputs", "outputs"} <= manifest.keys()
        # Replacing an export deletes these files, so they must lie within it.
        is_sound = is_complete and all(Path(name).name == name for name in {**manifest["files"]})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise HeadraceError(
            f"{folder / MANIFEST} is corrupt, or is not Headrace's. Export to a new folder."
        )
    return manifest


def require_intact(folder: Path, manifest: dict[str, Any], names: Iterable[str]) -> None:
    """Flipped weights still load, and give wrong answers."""
    for name in set(names) & set(manifest["files"]):
        if not (folder / name).is_file() or _digest(folder / name) != manifest["files"][name]:
            raise HeadraceError(
                f"{folder / name} is missing, or is not the file that was exported. "
                "Copy the whole folder again, or export again."
            )


def require_room(target: Path) -> list[str]:
    """Refuse a place that cannot take an export. Returns the files of the one that is there."""
    with _writing(target):
        nearest = next(path for path in (target, *target.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise HeadraceError(f"{nearest} is a file. Give a folder for the export.")
        tempfile.TemporaryFile(dir=nearest).close()
        if is_export(target):
            return [*read_manifest(intact_copy(target))["files"], MANIFEST]
        if nearest == target and any(
            not n.startswith((STAGING_PREFIX, PREVIOUS)) for n in os.listdir(target)
        ):
            raise HeadraceError(
                f"{target} holds files, and is not an export. Give a new or empty folder."
            )
    return []


def install(source: Path, manifest: dict[str, Any], target: Path) -> None:
    """Copy an export over any that is at `target`. Other files there are left alone.

    The files are swapped and the folder is not, because it may be a mount or the current one.
    """
    new = [*manifest["files"], MANIFEST]
    require_intact(source, manifest, new)
    with _writing(target), contextlib.ExitStack() as stack:
        if not target.is_dir():
            require_room(target)
            target.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(target))  # so that the leftovers are no running export's
        old = require_room(target)
        _put_back(target)
        is_in_the_way = SCRIPT in new and SCRIPT not in old and (target / SCRIPT).exists()
        if is_in_the_way and _digest(target / SCRIPT) != manifest["files"][SCRIPT]:  # or a kill's
            raise HeadraceError(
                f"The export would overwrite your own {target / SCRIPT}. Rename that, or give "
                "another folder."
            )
        for leftover in (*target.glob(f"{STAGING_PREFIX}*"), target / PREVIOUS):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=target) as name:
            staging, previous = Path(name), target / PREVIOUS
            for file in manifest["files"]:
                shutil.copyfile(source / file, staging / file)
            _write_json(staging / MANIFEST, manifest)
            for file in new:
                sync(staging / file)
            previous.mkdir()
            try:
                _copy(present(target, old), target, previous)
                for file in present(target, dict.fromkeys([MANIFEST, *old])):
                    (target / file).unlink()
                for file in new:
                    os.replace(staging / file, target / file)
            except BaseException:
                for file in () if (target / MANIFEST).exists() else new:
                    (target / file).unlink(missing_ok=True)
                _put_back(target)
                shutil.rmtree(previous)
                raise
            shutil.rmtree(previous)


def _put_back(target: Path) -> None:
    previous = intact_copy(target)
    if previous != target:
        _copy(present(previous, [*read_manifest(previous)["files"], MANIFEST]), previous, target)


def _copy(names: Sequence[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).unlink(missing_ok=True)
        try:
            os.link(source / name, target / name)
        except OSError:  # a file system without links
            shutil.copyfile(source / name, target / name)


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HeadraceError(
            f"Cannot write to {target}: {first_line(error)}. Check its permissions and free "
            "space, or give another folder."
        ) from None


def _write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _digest(file: Path) -> str:
    digest = hashlib.sha256()
    with open(file, "rb") as stream:
        for block in iter(lambda: stream.read(1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()
