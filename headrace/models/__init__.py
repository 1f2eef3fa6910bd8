"""Building models, and everything that is done to them before they train."""
