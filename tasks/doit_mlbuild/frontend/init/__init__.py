"""`doit-mlbuild init`: create the initial files of a project."""
