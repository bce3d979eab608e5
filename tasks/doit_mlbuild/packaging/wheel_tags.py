"""Narrow a wheel's compatibility tag to what its binaries can run on."""

import re
from collections.abc import Mapping

from doit_mlbuild.packaging import elf

_GLIBC_BY_ALIAS = {"manylinux1": (2, 5), "manylinux2010": (2, 12), "manylinux2014": (2, 17)}
_EXTENSION_PATTERN = re.compile(r"\.cpython-(3\d+t?)-[^/]*\.so$")


def correct_file_name(
    file_name: str, binaries: Mapping[str, elf.Elf | None], arch: str, python_name: str
) -> str:
    """Return the wheel's `file_name` with a true tag.

    `binaries` has its members for `arch`, with None for a static library. `python_name`, such as
    python3.11, is the interpreter that they were built with.
    """
    if not binaries:
        return file_name
    stem, python, abi, platforms = file_name.removesuffix(".whl").rsplit("-", 3)
    glibc = max((each.glibc_version for each in binaries.values() if each), default=())
    valid = [each for each in platforms.split(".") if _is_true_platform(each, arch, glibc)]
    abis = {f"cp{m[1]}" for name in binaries if (m := _EXTENSION_PATTERN.search(name))}
    modules = [name for name, each in binaries.items() if each and each.is_python_module]
    own_abi = python_name.replace("python", "cp").replace(".", "")
    if len(abis) == 1:  # a wheel with a module for each of several versions is portable
        (required,) = abis
        python, abi = (
            (python, abi) if abi.startswith(required) else (required.rstrip("t"), required)
        )
    elif modules and not abis and abi == "none":
        is_stable = all(name.endswith(".abi3.so") for name in modules)
        python, abi = own_abi.rstrip("t"), "abi3" if is_stable else own_abi
    return f"{stem}-{python}-{abi}-{'.'.join(valid) or f'linux_{arch}'}.whl"


def update_metadata(text: bytes, file_name: str) -> bytes:
    """Return the WHEEL file `text` with the tags of `file_name`."""
    from packaging.utils import parse_wheel_filename

    lines = [x for x in text.splitlines() if x and not x.startswith((b"Tag:", b"Root-Is-Purelib:"))]
    tags = sorted(f"Tag: {tag}".encode() for tag in parse_wheel_filename(file_name)[3])
    return b"\n".join([*lines, b"Root-Is-Purelib: false", *tags, b""])


def _is_true_platform(platform: str, arch: str, required_glibc: tuple[int, ...]) -> bool:
    if not (match := re.fullmatch(r"(\w*?linux\d*)(?:_(\d+)_(\d+))?_(.+)", platform)):
        return platform != "any"  # one such as Android's is the project's own choice
    family, major, minor, tagged_arch = match.groups()
    if not tagged_arch.startswith(arch):
        return False
    if family == "manylinux" and major:
        return required_glibc <= (int(major), int(minor))
    if family in _GLIBC_BY_ALIAS:
        return required_glibc <= _GLIBC_BY_ALIAS[family]
    return family == "linux" or not required_glibc
