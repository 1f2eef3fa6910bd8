"""The PopART enumerations that session options take."""

import enum

RecomputationType = enum.IntEnum(
    "RecomputationType", "NoRecompute Standard NormOnly Pipeline RecomputeAll", start=0
)
AccumulateOuterFragmentSchedule = enum.IntEnum(
    "AccumulateOuterFragmentSchedule",
    "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized",
    start=0,
)
