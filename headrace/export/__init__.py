"""Trying runtimes on a model, proving each against the original, and keeping the fastest."""
