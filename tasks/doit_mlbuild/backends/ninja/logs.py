"""Parsers for Ninja's build log (.ninja_log) and dependency log (.ninja_deps)."""

import os
import struct
from collections.abc import Collection
from pathlib import Path

from doit_mlbuild.support.errors import BuildError

_DEPS_HEADER = b"# ninjadeps\n\x04\0\0\0"
_DEPS_RECORD_FLAG = 1 << 31


def _read_if_present(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def read_build_log(build_dir: Path) -> dict[str, str]:
    """Return each output's last log line, which changes whenever its command completes again."""
    lines = os.fsdecode(_read_if_present(build_dir / ".ninja_log")).split("\n")[1:-1]
    return {fields[3]: line for line in lines if len(fields := line.split("\t")) == 5}


class DependencyLog:
    """The inputs of each output, parsed directly: `ninja -t deps` prints hundreds of megabytes."""

    def __init__(self, build_dir: Path) -> None:
        self.paths: list[str] = []
        self._input_ids: dict[int, memoryview] = {}  # by output ID; an ID is an index into `paths`
        content = _read_if_present(build_dir / ".ninja_deps")
        if len(content) > len(_DEPS_HEADER) and not content.startswith(_DEPS_HEADER):
            if content.startswith(_DEPS_HEADER[:12]):
                raise BuildError(
                    f"{build_dir}/.ninja_deps has an unsupported version; use Ninja 1.10 to 1.13"
                )
            return
        view, offset, directory = memoryview(content), len(_DEPS_HEADER), str(build_dir)
        while offset + 4 <= len(content):
            (size,) = struct.unpack_from("<I", content, offset)
            start, offset = offset + 4, offset + 4 + size % _DEPS_RECORD_FLAG
            if offset > len(content) or size % 4:  # Ninja also discards a truncated record
                break
            if size & _DEPS_RECORD_FLAG:
                (output_id,) = struct.unpack_from("<I", content, start)
                self._input_ids[output_id] = view[start + 12 : offset].cast("I")
            else:
                path = os.fsdecode(content[start : offset - 4].rstrip(b"\0"))
                self.paths.append(
                    path if path[:1] == "/" else os.path.normpath(f"{directory}/{path}")
                )

    def list_inputs(self, output: str) -> list[str]:
        input_ids = (
            self._input_ids.get(self.paths.index(output), ()) if output in self.paths else ()
        )
        return [self.paths[input_id] for input_id in input_ids]

    def find_dependent_outputs(self, inputs: Collection[str]) -> set[str]:
        query_ids = {path_id for path_id, path in enumerate(self.paths) if path in inputs}
        if not query_ids:
            return set()
        return {
            self.paths[output_id]
            for output_id, input_ids in self._input_ids.items()
            if not query_ids.isdisjoint(input_ids)
        }
