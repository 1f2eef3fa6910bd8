"""Datasets as random-access tables, whatever their format."""

UNFINISHED_MARKER = "UNFINISHED_PACK"
