"""Schedules for a CPU, written once: TVM's default is plain nested loops, and tuning takes hours.

Convolutions and matrix products keep a tile of outputs in vector registers, a few positions by
LANES channels, and read their weights from a packed copy that stays in cache.
"""

from __future__ import annotations

import contextlib
from typing import Any

LANES = 16
POSITIONS = (6, 5, 4, 7, 3, 2, 1)
"""The first that divides a row. Six positions fill twelve of AVX2's sixteen registers."""


def scheduled(module: Any) -> Any:
    """A Relax module, in channels-last layout, fused and scheduled."""
    import tvm
    from tvm import relax

    module = relax.transform.DecomposeOpsForInference()(module)
    module = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]})(module)
    module = relax.get_pipeline("zero")(module)
    for name, function in list(module.functions.items()):
        if not isinstance(function, relax.Function):
            # A function that does not fit keeps its plain loops, which are right too.
            with contextlib.suppress(tvm.s_tir.ScheduleError):
                module[name] = _schedule(tvm.s_tir.Schedule(function))
    return module


def _schedule(schedule: Any) -> Any:
    import tvm

    for block in _blocks(schedule)[:-1]:
        if not _reductions(schedule, block) and "pad" not in schedule.get(block).name_hint:
            with contextlib.suppress(tvm.s_tir.ScheduleError):  # it is an output too
                schedule.compute_inline(block)
    for block in _blocks(schedule):
        loops, count = schedule.get_loops(block), _reductions(schedule, block)
        spatial, summed = loops[: len(loops) - count], loops[len(loops) - count :]
        is_product = count and len(schedule.get(block).reads) == 2 and len(spatial) > 1
        if is_product and _extent(schedule, spatial[-1]) % LANES == 0:
            _tile(schedule, block, spatial, summed)
        elif len(spatial) > 2:
            schedule.reorder(*summed, spatial[-1])
            schedule.parallel(schedule.fuse(*spatial[:2]))
    return schedule.mod["main"]


def _tile(schedule: Any, block: Any, spatial: list[Any], summed: list[Any]) -> None:
    *outer, row, channels = spatial
    positions = next(count for count in POSITIONS if _extent(schedule, row) % count == 0)
    tiles, position = schedule.split(row, [None, positions])
    groups, lane = schedule.split(channels, [None, LANES])
    schedule.reorder(groups, *outer, tiles, *summed, position, lane)
    registers = schedule.cache_write(block, 0, "global")
    schedule.reverse_compute_at(registers, tiles)
    weights = schedule.cache_read(block, 1, "global")
    schedule.compute_at(weights, groups)
    schedule.parallel(groups)
    schedule.unroll(position)
    for loop in (lane, schedule.get_loops(registers)[-1], schedule.get_loops(weights)[-1]):
        schedule.vectorize(loop)
    schedule.decompose_reduction(block, summed[0])


def _blocks(schedule: Any) -> list[Any]:
    return list(schedule.get_child_blocks(schedule.get_sblock("root")))


def _reductions(schedule: Any, block: Any) -> int:
    return sum(axis.iter_type == axis.CommReduce for axis in schedule.get(block).iter_vars)


def _extent(schedule: Any, loop: Any) -> int:
    """1 for the batch, which is known only when it runs."""
    return int(getattr(schedule.get(loop).extent, "value", 1))
