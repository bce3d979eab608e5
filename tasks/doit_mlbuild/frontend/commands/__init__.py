"""Tasks that are not build steps."""
