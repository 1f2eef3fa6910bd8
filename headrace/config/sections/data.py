"""Which images and labels make up a dataset, and its splits."""

import codecs
import re
from dataclasses import dataclass
from typing import Any, Optional, Tuple, Union

from headrace.config.sections.pixels import PixelSpec
from headrace.config.sections.setting import setting
from headrace.config.sections.storage import StorageSpec
from headrace.config.tasks import TASKS
from headrace.errors import SettingsError

SYNTHETIC_DATA = ("generated", "synthetic", "real")
IMAGENET_DATA = ("imagenet", "imagenet1k", "imagenet21k")
STORED_DATA = (
    "auto",
    "folder",
    "webdataset",
    "tfrecord",
    "table",
    "parquet",
    "array",
    *IMAGENET_DATA,
    "cifar10",
    "cifar100",
)


def parse_names(given: Any) -> Tuple[str, ...]:
    """A name may hold spaces and commas, so text is never split here."""
    items = given if isinstance(given, (list, tuple)) else [] if given is None else [given]
    return tuple(str(item).strip() for item in items if str(item).strip())


def _parse_pattern(given: Any) -> str:
    try:
        if re.compile(getattr(given, "pattern", str(given))).groups:
            return getattr(given, "pattern", str(given))
        problem = "has no group"
    except re.error as error:
        problem = f"is not a regular expression ({error})"
    raise SettingsError(
        f"label_pattern '{given}' {problem}. Put the class in parentheses, as in '^([a-z]+)'."
    )


def _parse_encoding(given: Any) -> str:
    try:
        "".encode(str(given))  # which refuses codecs that are not for text, such as hex
    except (LookupError, ValueError):
        raise SettingsError(
            f"encoding '{given}' is unknown. Give Python's name for it, such as cp932 or gbk."
        ) from None
    return codecs.lookup(str(given)).name


def _parse_depth(given: Any) -> Union[int, str]:
    text = str(given).strip().lower()
    if text != "leaf" and not (text.isdecimal() and int(text)):
        raise SettingsError(f"class_depth must be a number from 1, or leaf, not '{given}'.")
    return text if text == "leaf" else int(text)


@dataclass(frozen=True)
class DataSpec(PixelSpec, StorageSpec):
    data: str = setting(
        "auto",
        "the kind of dataset; auto detects it from data_path",
        choices=(*STORED_DATA, "shapes", *SYNTHETIC_DATA),
        free=True,
    )
    data_path: Optional[str] = setting(
        None, "the dataset's folder, archive, table or URL", free=True
    )
    task: str = setting(
        "auto",
        "what the labels mean; auto reads them as classes, one or several for an image",
        choices=("auto", *TASKS),
    )
    class_order: Tuple[str, ...] = setting(
        (), "for ordinal, the classes from lowest to highest; numbers need none", parse=parse_names
    )
    labels: Optional[str] = setting(None, "a table or list of labels; unset, found in the dataset")
    corrections: Optional[str] = setting(
        None,
        "a table of image,label that overrides the dataset's labels; an empty one drops the image",
        free=True,
    )
    encoding: Optional[str] = setting(
        None,
        "the tables' text encoding, such as cp932; unset, UTF-8, UTF-16 or Windows-1252",
        parse=_parse_encoding,
        free=True,
    )
    image_column: Optional[str] = setting(
        None, "the column that names each image, by title or by number from 1", verbatim=True
    )
    label_column: Tuple[str, ...] = setting(
        (),
        "the column of labels, by title or number; several are one-hot, or regression targets",
        parse=parse_names,
    )
    label_separator: Optional[str] = setting(
        None,
        "the separator of several labels in one cell: a character, space or never; unset, detected",
        verbatim=True,
    )
    uncertain: Optional[str] = setting(
        None,
        "what an uncertain flag, such as -1 beside 0 and 1, means; unset, absent",
        choices=("absent", "present", "skip"),
    )
    split_column: Optional[str] = setting(
        None, "the column that names each image's split", verbatim=True
    )
    group_column: Optional[str] = setting(
        None,
        "a column, such as a patient id, whose images stay together in a holdout or fold",
        verbatim=True,
    )
    label_pattern: Optional[str] = setting(
        None,
        "a regular expression whose first group, in a file's name, is the class",
        parse=_parse_pattern,
    )
    class_depth: Union[int, str] = setting(
        1, "the folder level that names the class: a number, or leaf", parse=_parse_depth
    )
    include: Tuple[str, ...] = setting(
        (), "globs of the files to keep; one with no slash matches names", parse=parse_names
    )
    exclude_classes: Tuple[str, ...] = setting((), "classes to leave out", parse=parse_names)
    drop_duplicates: bool = setting(
        False, "keep one image of each set of duplicates, dropping the training copy of a leak"
    )
    duplicate_match: Optional[str] = setting(
        None,
        "what drop_duplicates drops: copies (as when unset), or similar images too",
        choices=("copies", "similar"),
        released="similar",
    )
    iterations: int = setting(
        100, "length of generated, synthetic and real data, in host calls", least=1
    )
    holdout: float = setting(
        0.0, "share of each class kept for validation, if there is no such split", least=0, below=1
    )
    holdout_by: str = setting(
        "name",
        "name keeps the held-out images when others are added; position holds out an exact share",
        choices=("name", "position"),
        released="position",
    )
    folds: Optional[int] = setting(
        None, "the number of cross-validation folds, in place of holdout", least=2
    )
    fold: int = setting(
        0, "the fold to validate on, from 0; the value of folds means 0 too", least=0
    )
    data_version: int = setting(
        3,
        "the rules for reading labels, splits and groups; an older run keeps its own",
        least=1,
        most=3,
        released=1,
    )

    @property
    def label_kind(self) -> Optional[str]:
        """The labels that `task` asks for, if it is given."""
        return None if self.task == "auto" else TASKS[self.task].labels


SELECTING = tuple(DataSpec.__annotations__)
"""The settings that decide which images a dataset has, and their labels."""
READING = (
    "encoding",
    "image_column",
    "label_column",
    "label_separator",
    "uncertain",
    "label_pattern",
    "class_depth",
    "include",
)
"""Those that may well suit another dataset of the same making."""
