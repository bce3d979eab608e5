"""Finished packages and wheels, kept by all that went into them."""
