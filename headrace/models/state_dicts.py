"""Finding a model's weights in what another trainer saved."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection
from typing import Any

import torch

from headrace.errors import HeadraceError, some_of

HOLDERS = ("model", "state_dict", "model_state_dict", "model_state", "net")
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
AVERAGED = re.compile(r"(?i)(^|[._])(ema|swa|teacher|momentum)[._]|encoder_k\.")


def state_dict_in(content: Any, own_keys: Collection[str], path: str) -> dict[str, torch.Tensor]:
    """Where the model was one attribute of another, as in Lightning, only what is under that."""
    for key in HOLDERS:
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    items = content.items() if isinstance(content, dict) else ()
    given = {WRAPPERS.sub("", str(key)): value for key, value in items if torch.is_tensor(value)}
    if not given:
        raise HeadraceError(f"{path} holds no state dict. Save `model.state_dict()` and give that.")
    starts = ((key, m.end()) for key in given for m in re.finditer(r"^|\.", key))
    counts = collections.Counter(key[:start] for key, start in starts if key[start:] in own_keys)
    best = [prefix for prefix in counts if counts[prefix] == max(counts.values())]
    if "" in best or not best or 2 * counts[best[0]] < len(own_keys):
        return given
    best = [prefix for prefix in best if not AVERAGED.search(prefix)] or best
    if len(best) > 1:
        raise HeadraceError(
            f"{path} holds several such models, under {some_of(map(repr, best))}. Save the state "
            "dict of one."
        )
    return {key[len(best[0]) :]: value for key, value in given.items() if key.startswith(best[0])}
