"""Whole-dataset jobs: checking, packing and plotting."""
