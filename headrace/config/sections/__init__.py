"""Every setting, once, in the spec of the part that reads it.

These annotations are read at run time, on Python 3.8 too, so they use `Optional` and `Tuple`.
"""
