"""Graphcore IPUs, through PopTorch and PopDist. Importing this package needs neither."""
