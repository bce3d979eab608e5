"""Fetch sources, apply patches and fixups, and maintain the editable work tree."""
