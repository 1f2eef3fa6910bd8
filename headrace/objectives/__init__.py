"""Losses, with the parameters and the state that they need."""
