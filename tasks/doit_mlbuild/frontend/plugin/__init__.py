"""The only layer that imports doit."""
