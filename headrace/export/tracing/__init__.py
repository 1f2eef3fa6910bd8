"""From a module to a traced program and an ONNX file.

This happens in the caller's process, the only one sure to know the module's classes.
"""

from headrace.export.tracing.program import TRACED_BATCH, trace, trace_batch_of_one

__all__ = ["TRACED_BATCH", "trace", "trace_batch_of_one"]
