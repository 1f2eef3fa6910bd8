"""Packing a dataset, from Python or for `headrace pack`."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Any

from headrace.config.launch import cores_per_process
from headrace.datasets.decode import native
from headrace.datasets.factory import Dataset, data_spec
from headrace.datasets.sources.splits import UNLABELLED
from headrace.datasets.tools.packing import WRITERS, PackOptions, write_pack
from headrace.errors import SettingsError
from headrace.files import user_path
from headrace.storage import is_url

log = logging.getLogger(__name__)


def pack(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    format: str = "webdataset",
    shard_size: int = 1000,
    keep_bytes: bool = False,
    train_steps: Sequence[str] = (),
    validation_steps: Sequence[str] = (),
    jpeg_quality: int | None = None,
    skip_damaged: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write the dataset at `source` as shards, and return what `headrace pack --json` prints.

    Any data setting is a keyword. A test split, labelled or not, takes `validation_steps`.
    """
    if format not in WRITERS or shard_size < 1:
        raise SettingsError(f"format is {' or '.join(WRITERS)}, and shard_size at least 1.")
    if (jpeg_quality or 0) > 100:
        raise SettingsError(f"--jpeg-quality goes up to 100, not {jpeg_quality}.")
    if is_url(target):
        raise SettingsError("pack writes to a folder. Pack locally, and copy that to the store.")
    native.warn_if_missing()
    dataset = Dataset(data_spec(source, settings))
    names = [name for name in dataset.splits if not (name == "test" and dataset.test_is_validation)]
    sources = {name: dataset.split(name) for name in names or ["train"]}
    unlabelled = dataset.unlabelled()
    if unlabelled is not None:
        sources[UNLABELLED] = unlabelled
    steps = {"train": train_steps, "validation": validation_steps}
    for split in steps.keys() - sources.keys():
        if steps[split] and not (split == "validation" and sources.keys() - {"train"}):
            raise SettingsError(
                f"{sources[names[0]].path} has no {split} split. Drop --{split}-steps."
            )
    if dataset.spec.group_column and "validation" not in sources:
        log.warning("Shards do not keep groups. To hold whole groups out, pack with a holdout.")
    steps["test"] = steps[UNLABELLED] = validation_steps
    workers = workers or cores_per_process()
    options = PackOptions(
        format, shard_size, steps, jpeg_quality, not keep_bytes, skip_damaged, workers
    )
    folder = user_path(target)
    metadata = write_pack(sources, folder, options)
    return {
        "target": str(folder),
        "bytes": sum(f.stat().st_size for f in folder.iterdir()),
        "metadata": metadata,
    }
