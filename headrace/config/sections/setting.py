"""How a setting is declared."""

import dataclasses
from typing import Any

TRUE = ("true", "yes", "on", "1")
FALSE = ("false", "no", "off", "0")


def setting(default: Any, help: str, **rules: Any) -> Any:
    """A field with a line of help, and any of these rules:

    `choices`, and the limits `least`, `most`, `above` and `below`;
    `parse`, a function from what was typed or stored to the value, in place of the type's own;
    `free`, if it does not change the updates, and so may differ when a run resumes;
    `released`, its value in a stored run that lacks it, where that is not the default;
    `verbatim`, for text in which a leading ~ is no home folder.
    """
    return dataclasses.field(default=default, metadata={"help": help, **rules})
