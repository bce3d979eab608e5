"""The stored records of a work tree. Their encoded field names are format 1."""

from msgspec import Struct, field

from doit_mlbuild.support.manifest import Manifest

FORMAT_VERSION = 1


class PhaseSnapshot(Struct):
    """The tree's differences from the base at the start of a phase that may write into it."""

    phase: str
    base_differences: Manifest = field(name="before")


class AbsorbedEdit(Struct):
    """A local modification that a recipe change also made, in whole or in part. All are states."""

    base: str
    modified: str  # the user's version, on top of `base`
    merged: str  # what the update wrote


class WorkTreeState(Struct):
    format_version: int = field(default=FORMAT_VERSION, name="format")
    # Maps each path to the phase that wrote it and its file state.
    in_source_outputs: dict[str, tuple[str, str]] = field(default_factory=dict, name="byproducts")
    kept_paths: list[str] = field(default_factory=list, name="kept")
    phase_snapshot: PhaseSnapshot | None = field(default=None, name="window")
    absorbed_edits: dict[str, AbsorbedEdit] = field(default_factory=dict, name="absorbed")


class JournalEntry(Struct):
    path: str
    file_state: str | None = field(name="content")  # to write to disk; None writes nothing
    base_state: str = field(name="base")  # to record in the base
