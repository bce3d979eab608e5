"""NVIDIA CUDA: select architectures, check nvcc, and read a binary's device code."""

import re
import shutil
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from doit_mlbuild.execution import diagnosis, process
from doit_mlbuild.recipe.model import Cuda
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.toolchain.accelerators.base import Toolkit

_ARCHITECTURE_PATTERN = r"(?:sm_)?(\d+)\.?(\d[a-z]?(?:-real|-virtual)?)"
# A fat binary is a header, then one entry for each architecture's machine code or PTX.
_FATBIN_MAGIC, _PTX_KIND = 0xBA55ED50, 1
_FATBIN_HEADER = struct.Struct("<I2xHQ")  # magic, header size, size
_ENTRY_HEADER = struct.Struct("<H2xIQ12xI")  # kind, header size, size, architecture


class CudaToolkit(Toolkit):
    compiler_variable, default_compiler = "CUDACXX", "nvcc"
    selector_variables = ("CUDAHOSTCXX", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    section: Cuda

    def resolve_architectures(self) -> list[str]:
        names, location = _split_names(self.section.architectures), self.section.location
        if "native" in names:
            native = _query_installed_gpus() or _split_names(self.section.without_gpu)
            if not native:
                raise BuildError(
                    "the CUDA architecture is 'native', but there is no GPU",
                    location,
                    "Name an architecture, or give 'without_gpu' in the recipe.",
                )
            names = [name for name in names if name != "native"] + native
        architectures = set()
        for name in names or [""]:
            if not (match := re.fullmatch(_ARCHITECTURE_PATTERN, name)):
                raise BuildError(
                    f"'{name}' is not a CUDA architecture",
                    location,
                    "Write it as 86, 8.6, sm_86, 90a, 90-real or 90-virtual.",
                )
            architectures.add(match[1] + match[2])
        return sorted(architectures)

    def get_variables(self, programs: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
        # nvcc would otherwise use the first gcc on the PATH.
        is_selected = "-ccbin" in env.get("NVCC_PREPEND_FLAGS", "")
        return {"CUDAHOSTCXX": programs["CXX"]} if "CXX" in programs and not is_selected else {}

    def check_compiler(
        self, compiler: str, architectures: Sequence[str], env: Mapping[str, str]
    ) -> Iterator[BuildError]:
        # A test compile also checks the host compiler, and accepts 90a, which nvcc does not list.
        numbers = [architecture.partition("-")[0] for architecture in architectures]
        options = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
        if (failure := _try_compile(compiler, options, env)) is None:
            return
        if (default_failure := _try_compile(compiler, [], env)) is not None:
            yield BuildError(
                "nvcc cannot compile an empty kernel", self.section.location, default_failure
            )
        if default_failure != failure:
            listing = process.run_command([compiler, "--list-gpu-code"], env=env, check=False)
            yield BuildError(
                f"nvcc cannot compile for architecture {', '.join(architectures)}",
                self.section.location,
                f"{failure}\nThis nvcc lists: {' '.join(process.decode_output(listing).split())}",
            )

    def find_missing_architectures(
        self, binary: Path, sections: Mapping[str, tuple[int, int]], architectures: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        with binary.open("rb") as stream:
            images = sorted(set(_read_images(stream, *sections.get(".nv_fatbin", (0, 0)))))
        return [name for name in architectures if _get_image_name(name) not in images], images


def _try_compile(compiler: str, options: list[str], env: Mapping[str, str]) -> str | None:
    """Compile an empty kernel. Return the diagnosed error, or None on success."""
    host = ["-ccbin", env["CUDAHOSTCXX"]] if env.get("CUDAHOSTCXX") else []
    with tempfile.TemporaryDirectory(prefix="mlbuild-") as directory:
        Path(directory, "probe.cu").write_text("__global__ void probe() {}\n")
        command = [compiler, "-c", "probe.cu", *host, *options]
        result = process.run_command(command, cwd=Path(directory), env=env, check=False)
    output = process.decode_output(result).splitlines()
    return diagnosis.diagnose_output(output) if result.returncode else None


def _split_names(texts: tuple[str, ...]) -> list[str]:
    return re.findall(r"[^\s,;]+", " ".join(texts))


def _query_installed_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    listing = process.run_command(query, check=False).stdout.decode()
    return re.findall(r"^\s*(\d+\.\d)\s*$", listing, re.MULTILINE)


def _get_image_name(architecture: str) -> str:
    number = re.split(r"\D", architecture)[0]
    return f"{number}-{'virtual' if architecture.endswith('-virtual') else 'real'}"


def _read_images(stream: BinaryIO, offset: int, size: int) -> Iterator[str]:
    """Yield a name such as 90-real or 90-virtual for each image in the .nv_fatbin section."""

    def read_header(layout: struct.Struct, position: int) -> tuple[int, ...]:
        stream.seek(position)
        return layout.unpack(stream.read(layout.size))

    end = offset + size
    while offset + _FATBIN_HEADER.size <= end:
        magic, header_size, length = read_header(_FATBIN_HEADER, offset)
        if magic != _FATBIN_MAGIC:  # the linker's padding
            offset += 8
            continue
        entry, offset = offset + header_size, offset + max(header_size + length, 8)
        while entry < min(offset, end - _ENTRY_HEADER.size):
            kind, header_size, length, architecture = read_header(_ENTRY_HEADER, entry)
            yield f"{architecture}-{'virtual' if kind == _PTX_KIND else 'real'}"
            entry += max(header_size + length, 8)
