"""The processes of one run, and how they synchronise gradients."""
