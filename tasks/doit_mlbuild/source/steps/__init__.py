"""The fetch, submodule, patch, fixup and source steps."""
