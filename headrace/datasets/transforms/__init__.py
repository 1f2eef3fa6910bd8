"""Preprocessing steps, the pipelines that they form, and the plan that fuses them."""
