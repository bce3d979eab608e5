"""Errors, files, manifests, locks and console output, used by every other package."""
