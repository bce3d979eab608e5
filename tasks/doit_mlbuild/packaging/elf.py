"""Read an ELF executable or shared library, and change its run paths."""

import os
import posixpath
import re
import struct
import sys
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from doit_mlbuild.execution import process
from doit_mlbuild.toolchain import programs

MAGIC = b"\x7fELF"
_EXECUTE_FLAG = 1
_ORIGIN_PATTERN = re.compile(r"\$(ORIGIN\b|\{ORIGIN\})")


class Elf(NamedTuple):
    machine: str
    needed: list[str]
    run_paths: list[str]
    uses_rpath: bool  # DT_RPATH, unlike DT_RUNPATH, also applies to the libraries that it loads
    has_executable_stack: bool
    has_symbols: bool
    has_trailing_data: bool  # as a self-extracting program has
    sections: dict[str, tuple[int, int]]  # offset and size, by name
    glibc_version: tuple[int, ...]  # the newest that its symbols need
    is_python_module: bool


def read_elf(path: Path) -> Elf | None:
    """Return None if `path` is not an ELF executable or shared library."""
    with path.open("rb") as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            return None
        from elftools.common.exceptions import ELFError
        from elftools.elf.elffile import ELFFile

        try:
            return _parse_elf(ELFFile(stream))
        except (ELFError, struct.error):  # malformed, as test data may be, and so not loadable
            return None


def _shorten_run_path(stream: BinaryIO, text: bytes) -> bool:
    """Overwrite the run path with `text`, or remove it if empty. Return False if it cannot fit."""
    from elftools.elf.elffile import ELFFile

    file: Any = ELFFile(stream)
    dynamic = file.get_section_by_name(".dynamic")
    tags = list(dynamic.iter_tags())
    indexes = [n for n, tag in enumerate(tags) if tag["d_tag"] in ("DT_RPATH", "DT_RUNPATH")]
    if len(indexes) != 1 or file["e_machine"] == "EM_MIPS":  # whose tags are position-dependent
        return False
    tag, tag_size = tags[indexes[0]], dynamic["sh_entsize"]
    capacity = len(os.fsencode(getattr(tag, tag["d_tag"][3:].lower())))
    if len(text) >= capacity:
        return False
    stream.seek(file.get_section(dynamic["sh_link"])["sh_offset"] + tag["d_val"])
    stream.write((text + b"\0").ljust(capacity, b"X"))
    if not text:
        offset = dynamic["sh_offset"] + indexes[0] * tag_size
        stream.seek(offset + tag_size)
        later_tags = stream.read((len(tags) - indexes[0] - 1) * tag_size)
        stream.seek(offset)
        stream.write(later_tags)
    return True


def _parse_elf(file: Any) -> Elf | None:
    if file["e_type"] not in ("ET_EXEC", "ET_DYN") or file["e_machine"] in ("EM_CUDA", "EM_AMDGPU"):
        return None
    sections = {section.name: section for section in file.iter_sections()}
    dynamic = sections.get(".dynamic")
    if dynamic is not None and dynamic["sh_type"] == "SHT_NOBITS":  # a debug symbol file
        return None
    tags = list(dynamic.iter_tags()) if dynamic is not None else []
    rpaths, runpaths = (
        [getattr(tag, name) for tag in tags if tag["d_tag"] == f"DT_{name.upper()}"]
        for name in ("rpath", "runpath")
    )
    extents = {
        name: (section["sh_offset"], section["sh_size"])
        for name, section in sections.items()
        if section["sh_type"] != "SHT_NOBITS"
    }
    ends = [
        *(segment["p_offset"] + segment["p_filesz"] for segment in file.iter_segments()),
        *map(sum, extents.values()),
        file["e_shoff"] + file["e_shentsize"] * file.num_sections(),
    ]
    file.stream.seek(max(ends))
    has_trailing_data = bool(file.stream.read(1 << 16).strip(b"\0"))
    required = sections[".gnu.version_r"].iter_versions() if ".gnu.version_r" in sections else ()
    names = " ".join(entry.name for _, entries in required for entry in entries)
    glibc_versions = re.findall(r"\bGLIBC_(\d+\.\d+)", names)
    return Elf(
        file["e_machine"],
        [tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED"],
        [path for paths in runpaths or rpaths for path in paths.split(":")],
        bool(rpaths and not runpaths),
        any(each["p_flags"] & _EXECUTE_FLAG for each in file.iter_segments("PT_GNU_STACK")),
        ".symtab" in sections or ".debug_info" in sections,
        has_trailing_data,
        extents,
        max((tuple(map(int, each.split("."))) for each in glibc_versions), default=()),
        ".dynstr" in sections and b"\0PyInit_" in sections[".dynstr"].data(),
    )


def resolve_origin(run_path: str, binary_path: str) -> str:
    """Return `run_path` normalized, with $ORIGIN replaced by the directory of `binary_path`."""
    return posixpath.normpath(
        _ORIGIN_PATTERN.sub(lambda _: posixpath.dirname(binary_path) or ".", run_path)
    )


def set_run_paths(path: Path, binary: Elf, run_paths: list[str]) -> None:
    if run_paths == binary.run_paths:
        return
    # An in-place edit gives the same bytes as patchelf, which copies a file of possibly gigabytes.
    with path.open("r+b") as stream:
        if _shorten_run_path(stream, os.fsencode(":".join(run_paths))):
            return
    search_path = f"{os.path.dirname(sys.executable)}:{process.get_caller_path()}"
    if not (patchelf := programs.find_program("patchelf", search_path)):
        raise programs.MissingToolsError(["patchelf"])
    options = ["--force-rpath"] if binary.uses_rpath else []
    # --set-rpath overwrites the old string, which --remove-rpath alone would leave in the file.
    process.run_command([patchelf, *options, "--set-rpath", ":".join(run_paths), path])
    if not run_paths:
        process.run_command([patchelf, "--remove-rpath", path])
