"""User interfaces: the doit plugin, its commands, `doit-mlbuild` and the report."""
