"""The typed recipe. Its docstrings become docs/reference.md and the JSON Schema."""

from functools import cache
from typing import Annotated, Any, ClassVar, get_args

from msgspec import Struct, field, structs

from doit_mlbuild.recipe.scalars import (
    BuiltPath,
    Commit,
    EntryPattern,
    FileName,
    GitRef,
    GitUrl,
    Identifier,
    Name,
    Pattern,
    Relation,
    RelativePath,
    Sha1,
    Sha256,
    Sha512,
    Size,
    Url,
    Version,
    make_pattern_validator,
    validate_url,
)
from doit_mlbuild.support.errors import Location

# Distribution formats, by their name in the `formats` setting. Each is imported on first use.
PACKAGE_FORMATS = {
    "pacman": "doit_mlbuild.packaging.formats.pacman:Pacman",
    "rpm": "doit_mlbuild.packaging.formats.rpm:Rpm",
    "deb": "doit_mlbuild.packaging.formats.deb:Deb",
}

Value = bool | str
FormatName = Annotated[
    str, make_pattern_validator("|".join(PACKAGE_FORMATS), f"one of {', '.join(PACKAGE_FORMATS)}")
]
Header = Annotated[
    str, make_pattern_validator(r"[\w./+-]+", "a header name as in #include, such as vector")
]


def format_value(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class Item(Struct, frozen=True, kw_only=True):
    location: Location

    def get_explicit_fields(self, *excluded_fields: str) -> dict[str, Any]:
        """Return the non-default fields by name, without `location` and `excluded_fields`.

        Omitting defaults keeps step keys stable when the model gains a field.
        """
        defaults = dict(
            zip(self.__struct_fields__[::-1], self.__struct_defaults__[::-1], strict=False)
        )
        return {
            name: value
            for name, value in structs.asdict(self).items()
            if name not in ("location", *excluded_fields) and value != defaults.get(name)
        }


class Option(Item, frozen=True, kw_only=True):
    """A recipe option, set with `name=value`. A scalar is shorthand for `{default: ...}`."""

    shorthand: ClassVar[str] = "default"
    default: Value
    """The default value. `true` or `false` declares a boolean option, and any other value a string
    option. Templates in it may use `arch`."""
    choices: tuple[str, ...] = ()
    """The allowed values."""
    help: str = ""
    """The description that `doit options` prints."""
    requires: str | None = None
    """An expression that must be true when the option is true or non-empty."""
    builds: Name | None = None
    """A package that exists only when the option is true. `doit list` shows the package, and
    requesting it enables the option."""

    def __post_init__(self) -> None:
        if self.builds and not isinstance(self.default, bool):
            raise ValueError("'builds' requires an option whose default is true or false")


class SourceBase(Item, frozen=True, kw_only=True):
    """Keys that every source accepts."""

    name: Name | None = None
    """The name of the source's task. Default: the recipe name for the first source; otherwise
    derived from `into` or the file name."""
    into: RelativePath = "."
    """The destination directory in the source tree."""
    directory: RelativePath = field(default=".", name="from")
    """The subdirectory of the source to use as its root."""
    only: tuple[Pattern, ...] = ()
    """The paths to include, relative to `from`. A pattern that matches nothing is an error, except
    with `submodules`."""
    exclude: tuple[Pattern, ...] = ()
    """The paths to exclude, relative to `from`."""
    unpack: bool | None = None
    """`false` adds an archive as a file. `true` extracts it whatever its name. Default: decided
    by the file's name."""
    file: FileName | None = None
    """The file name to assign to the download; for `pypi`, the exact file to download."""


class Download(SourceBase, frozen=True, kw_only=True):
    """A download's checksum is verified before the file is cached. If the recipe has no checksum,
    the lockfile pins one."""

    sha1: Sha1 | None = None
    """The expected SHA-1 of the file."""
    sha256: Sha256 | None = None
    """The expected SHA-256 of the file."""
    sha512: Sha512 | None = None
    """The expected SHA-512 of the file."""


class UrlSource(Download, frozen=True, kw_only=True):
    """An archive or a file, downloaded from a URL."""

    url: tuple[Url, ...]
    """`http`, `https` or `file` URLs, tried in order."""

    def __post_init__(self) -> None:
        if not self.url:
            raise ValueError("'url' is empty")


class DebianSource(Download, frozen=True, kw_only=True):
    """An upstream archive from a Debian mirror."""

    debian: Annotated[
        str,
        make_pattern_validator(
            r"[a-z0-9][a-z0-9.+-]+_[^/\s]+", "a file name such as re2_20240702.orig.tar.gz"
        ),
    ]
    """The name of a source package's file, such as `re2_20240702.orig.tar.gz`."""
    component: Name = "main"
    """The Debian archive component that contains the file, such as `contrib`."""


class PypiSource(Download, frozen=True, kw_only=True):
    """A release from the package index that pip is configured to use."""

    pypi: Annotated[
        str,
        make_pattern_validator(
            r"[A-Za-z0-9][\w.-]*==[\w.+!-]+", "a name and version such as lightgbm==4.7.0"
        ),
    ]
    """`name==version`. Selects the source distribution, or else the pure-Python wheel."""


class PathSource(SourceBase, frozen=True, kw_only=True):
    """Local files, which are read on each run and never modified."""

    path: str
    """A directory, archive or file, relative to the project root. In a git checkout, ignored files
    are excluded."""
    sha1: Sha1 | None = None
    """The expected SHA-1 of an archive or file."""
    sha256: Sha256 | None = None
    """The expected SHA-256 of an archive or file."""
    sha512: Sha512 | None = None
    """The expected SHA-512 of an archive or file."""


class Override(Item, frozen=True, kw_only=True):
    """An alternative origin for a submodule or a dependency list entry."""

    url: tuple[GitUrl, ...] = ()
    """Replacement URLs. For a dependency list entry without `sha256`, the lockfile pins a
    checksum."""
    path: str | None = None
    """A local directory. It must contain its own submodules."""
    commit: Sha1 | None = None
    """The replacement commit, for a submodule."""
    sha256: Sha256 | None = None
    """The replacement checksum, for a dependency list entry."""

    def __post_init__(self) -> None:
        if self.path and (self.url or self.commit or self.sha256):
            raise ValueError("'path' cannot be combined with 'url', 'commit' or 'sha256'")


class GitSource(SourceBase, frozen=True, kw_only=True):
    """A commit of a git repository. Default: the commit at `HEAD`."""

    git: tuple[GitUrl, ...]
    """URLs or paths of the repository, tried in order."""
    tag: GitRef | None = None
    """The tag to check out."""
    branch: GitRef | None = None
    """The branch to check out."""
    commit: Commit | None = None
    """The commit to check out. With `tag`, it must be a full hash, and pins the tag in the
    recipe."""
    submodules: bool = False
    """`true` fetches all submodules recursively, at the commits that their parents pin."""
    lfs: bool = True
    """`false` leaves Git LFS files as pointers. Fetching their content requires `git-lfs`."""
    skip: tuple[Pattern, ...] = ()
    """Submodules to leave empty, by path from the repository root. A submodule that `exclude`
    matches is not fetched either."""
    override: dict[RelativePath, Override] = {}
    """Alternative origins, by submodule path from the repository root."""

    def __post_init__(self) -> None:
        if not self.git:
            raise ValueError("'git' is empty")
        if self.branch and (self.tag or self.commit):
            raise ValueError("'branch' cannot be combined with 'tag' or 'commit'")
        if self.tag and self.commit and len(self.commit) < 40:
            raise ValueError("with 'tag', 'commit' must be a full 40-digit hash")
        if (self.skip or self.override) and not self.submodules:
            raise ValueError("'skip' and 'override' require 'submodules: true'")
        if any(override.sha256 for override in self.override.values()):
            raise ValueError("a submodule's override accepts 'commit', not 'sha256'")


Source = UrlSource | GitSource | DebianSource | PypiSource | PathSource


class Transformation(Item, frozen=True, kw_only=True):
    """Keys that every item of `prepare` accepts."""

    name: Name | None = None
    """The name of the item's task."""
    directory: RelativePath = field(default=".", name="in")
    """The working directory of the item."""


class Patch(Transformation, frozen=True, kw_only=True):
    """A unified, context or git patch, or a mailbox of them. It must change a file."""

    patch: str
    """A file in `patches/<recipe>/`, a URL, or `${{ src_dir }}/PATH` for a patch inside a
    source."""
    strip: int = 1
    """The number of leading components to strip from the patch's paths."""
    fuzz: int = 0
    """The number of context lines that may differ."""
    ignore_whitespace: bool = False
    """`true` ignores whitespace differences."""
    optional: bool = False
    """`true` allows a patch under `${{ src_dir }}` to be missing."""
    sha256: Sha256 | None = None
    """The expected SHA-256 of a patch from a URL."""
    sha512: Sha512 | None = None
    """The expected SHA-512 of a patch from a URL."""


class DependencyList(Transformation, frozen=True, kw_only=True):
    """Downloads the dependencies that are listed in a file of the source tree."""

    fetch: RelativePath
    """The path of the file that lists the dependencies."""
    pattern: EntryPattern
    """A Python regular expression that matches one entry, with the groups `name`, `url` and
    optionally `checksum` (SHA-1, SHA-256 or SHA-512)."""
    into: RelativePath
    """The destination directory. Each entry is extracted into its own subdirectory."""
    take: tuple[Pattern, ...] = ("*",)
    """The names of the entries to include."""
    skip: tuple[Pattern, ...] = ()
    """The names of the entries to exclude."""
    exclude: tuple[Pattern, ...] = ()
    """The files to exclude from each entry."""
    rename: dict[Name, Name] = {}
    """Subdirectory names, by entry name. Default: the entry name."""
    override: dict[Name, Override] = {}
    """Alternative origins, by entry name."""

    def __post_init__(self) -> None:
        if any(override.commit for override in self.override.values()):
            raise ValueError("a dependency list's override accepts 'sha256', not 'commit'")
        for url in (url for override in self.override.values() for url in override.url):
            validate_url(url)


class FixupBase(Transformation, frozen=True, kw_only=True):
    """A fixup that changes nothing is an error."""

    optional: bool = False
    """`true` allows the fixup to change nothing."""


class Sed(FixupBase, frozen=True, kw_only=True):
    """Runs GNU sed, with its `r`, `w` and `e` commands disabled."""

    sed: tuple[str, ...]
    """The sed expressions. Together they form one script and one fixup."""
    files: tuple[Pattern, ...]
    """The files to edit."""


class Replace(FixupBase, frozen=True, kw_only=True):
    """Replaces every occurrence of a literal string."""

    replace: Annotated[str, make_pattern_validator(r"(?s).+", "a non-empty search string")]
    """The search string."""
    replacement: str = field(name="with")
    """The replacement string."""
    files: tuple[Pattern, ...]
    """The files to edit."""


class Append(FixupBase, frozen=True, kw_only=True):
    """Appends lines to files."""

    append: str
    """The lines to append."""
    files: tuple[Pattern, ...]
    """The files to edit."""


class Write(FixupBase, frozen=True, kw_only=True):
    """Writes a file."""

    write: RelativePath
    """The path of the file."""
    text: str
    """The content of the file."""
    executable: bool = False
    """`true` sets the file mode to 755."""


class Copy(FixupBase, frozen=True, kw_only=True):
    """Copies a file or a directory."""

    copy: RelativePath
    """The source path."""
    to: RelativePath
    """The destination path, including the name of the copy."""


class Remove(FixupBase, frozen=True, kw_only=True):
    """Removes files and directories."""

    remove: tuple[Pattern, ...]
    """The paths to remove."""


class Run(FixupBase, frozen=True, kw_only=True):
    """Runs a bash script in a copy of `files`, and applies the resulting changes."""

    run: str
    """The script. It reruns when `files`, or any outside file that it read, change."""
    files: tuple[Pattern, ...] = ("**",)
    """The input files of the script."""


Fixup = Sed | Replace | Append | Write | Copy | Remove | Run


class Toolchain(Item, frozen=True, kw_only=True):
    """The build tools. Without `conda` and `downloads`, they are found on your `PATH`."""

    conda: tuple[str, ...] = ()
    """conda-forge package specs. `ccache`, `cmake`, `ninja` and `make` are added if the build uses
    them. Tools missing from the environment are searched for in `/usr/local/bin`, `/usr/bin` and
    `/bin`."""
    downloads: tuple[UrlSource | PypiSource, ...] = ()
    """Tools to extract into `work/<variant>/tools`. That directory, its `bin` and its `usr/bin` are
    prepended to `PATH`. A single-file download is made executable, and `file` sets its name."""
    tools: tuple[str, ...] = ()
    """Additional programs that the build or its tests require."""
    checks: dict[str, str] = {}
    """`hint: script`. Each script runs in the build environment before the configure step. The hint
    of every failed script is printed."""


class Accelerator(Item, frozen=True, kw_only=True):
    implementation: ClassVar[str]  # `module:class` of its toolchain.accelerators.base.Toolkit


class BuildSystem(Item, frozen=True, kw_only=True):
    implementation: ClassVar[str]  # `module:class` of its backends.base.Backend


class Cuda(Accelerator, frozen=True, kw_only=True):
    """CUDA settings. Before the build, nvcc compiles a test file for the architectures."""

    implementation = "doit_mlbuild.toolchain.accelerators.cuda:CudaToolkit"
    architectures: tuple[str, ...] = ("native",)
    """GPU architectures, such as `80,90`, `8.6`, `90a`, `90-real` or `90-virtual`; `native` selects
    this machine's GPUs. CMake receives them as `CMAKE_CUDA_ARCHITECTURES`; define that as `false`
    for a project that sets its own architecture flags."""
    without_gpu: tuple[str, ...] = ()
    """The architectures that replace `native` on a machine without a GPU."""


class CMake(BuildSystem, frozen=True, kw_only=True):
    """CMake 3.20 or later, with Ninja 1.10 or later."""

    implementation = "doit_mlbuild.backends.cmake.backend:CMakeBackend"
    source: RelativePath = "."
    """The directory that contains `CMakeLists.txt`."""
    defines: dict[str, Value | tuple[str, ...]] = {}
    """`-D` values. Unquoted `true` and `false` become `ON` and `OFF`; a list is joined with `;`."""
    fetch_content: RelativePath | None = None
    """A directory in the source tree. FetchContent uses each subdirectory as the dependency of that
    name, and downloads nothing. It does not search for installed packages unless you define
    `FETCHCONTENT_TRY_FIND_PACKAGE_MODE`."""
    precompile: dict[Name, tuple[Header, ...]] = {}
    """`target: headers`, with header names as in `#include`. The headers are precompiled once, and
    become inputs of each of the target's C++ files."""
    unity: tuple[str, ...] = ()
    """The targets, or patterns, whose sources are compiled in groups. Verify them with
    `doit check-unity`."""
    unity_exclude: tuple[Pattern, ...] = ()
    """The sources of those targets that are compiled alone."""
    unity_size: int = 24
    """The most sources in one group. The mean is about half of it."""
    unity_constants: tuple[str, ...] = ()
    """Internal variables that never change, so that `check-unity` lets a group share them. Each
    matches any part of a name."""
    args: tuple[str, ...] = ()
    """Additional arguments for the configure command."""
    targets: tuple[str, ...] = ()
    """The targets to build instead of `all`."""
    install: bool = True
    """`false` skips installation, for packages that `copy` from the build directory."""


class Bazel(BuildSystem, frozen=True, kw_only=True):
    """Bazel, run in a copy of the source tree."""

    implementation = "doit_mlbuild.backends.bazel:BazelBackend"
    targets: tuple[str, ...]
    """The targets to build."""
    configure: tuple[str, ...] = ()
    """A script to run before the build. Its stdin is empty, so answer its prompts through `env`."""
    args: tuple[str, ...] = ()
    """Options for `bazel build`, one argument per item."""


class Make(BuildSystem, frozen=True, kw_only=True):
    """Make, run in a copy of the source tree."""

    implementation = "doit_mlbuild.backends.make:MakeBackend"
    configure: tuple[str, ...] = ()
    """The configure script. It reruns when the script, the list of source files, or a file that it
    opened changes."""
    directory: RelativePath = field(default=".", name="in")
    """The directory that contains the makefile."""
    args: tuple[str, ...] = ()
    """Additional arguments for `make`."""
    targets: tuple[str, ...] = ()
    """The targets to build."""
    install: tuple[str, ...] = ("install",)
    """The install targets; `[]` for none. Make receives `DESTDIR`, `PREFIX` and `prefix`."""
    incremental: bool = False
    """`true` keeps the build outputs if only file contents changed. Set it if the build tracks its
    header dependencies and flags."""


class Script(BuildSystem, frozen=True, kw_only=True):
    """Scripts, run in a copy of the source tree. `script: TEXT` is shorthand for `run`."""

    implementation = "doit_mlbuild.backends.script:ScriptBackend"
    shorthand: ClassVar[str] = "run"
    run: tuple[str, ...]
    """The build script."""
    configure: tuple[str, ...] = ()
    """The configure script. It reruns under the same conditions as `make.configure`."""
    install: tuple[str, ...] = ()
    """The script that installs under `"$DESTDIR$PREFIX"`."""
    incremental: bool = False
    """`true` keeps the build outputs if only file contents changed, like `make.incremental`."""


class Cross(Item, frozen=True, kw_only=True):
    """Cross-compilation settings."""

    arch: Name
    """The target CPU architecture, which appears in archive names."""
    triplet: Name | None = None
    """The target triplet, such as `aarch64-linux-gnu`. Sets `CC`, `CXX`, `AR`, `RANLIB`, `STRIP`
    and `OBJCOPY`."""
    emulator: str = ""
    """The command that runs target programs, such as `qemu-aarch64 -L /usr/aarch64-linux-gnu`. It
    is passed to CMake, and to tests as `$EMULATOR`."""


class Build(Item, frozen=True, kw_only=True):
    """The build configuration. Requires exactly one of `cmake`, `bazel`, `make` and `script`."""

    cmake: CMake | None = None
    """Build with CMake."""
    bazel: Bazel | None = None
    """Build with Bazel."""
    make: Make | None = None
    """Build with Make."""
    script: Script | None = None
    """Build with custom scripts."""
    env: dict[Identifier, str] = {}
    """Environment variables. A variable whose name ends in `FLAGS` is appended to the toolchain's
    value, and one whose name ends in `PATH` is prepended. `CC`, `CXX` and `CUDACXX` select the
    compilers. `CUDAHOSTCXX` selects nvcc's host compiler, and defaults to `CXX`."""
    writable: tuple[str, ...] = ()
    """Further files or directories that the variant's commands may write, absolute or relative to
    the project. They must exist, and are not tracked as inputs."""
    cuda: Cuda | None = None
    """Enables nvcc, even if the section is empty."""
    cross: Cross | None = None
    """Enables cross-compilation."""

    def __post_init__(self) -> None:
        if len(self.get_sections(BuildSystem)) != 1:
            names = ", ".join(list_build_keys(BuildSystem))
            raise ValueError(f"'build' requires exactly one of: {names}")

    def get_sections(self, base: type[Item]) -> dict[str, Any]:
        """Return the recipe's sections of type `base`, by key."""
        return {key: getattr(self, key) for key in list_build_keys(base) if getattr(self, key)}


@cache
def list_build_keys(base: type[Item]) -> list[str]:
    """Return the keys of `build` whose type derives from `base`: all that are registered."""
    return [
        key
        for key, annotation in Build.__annotations__.items()
        if any(base in getattr(member, "__mro__", ()) for member in get_args(annotation))
    ]


class Wheel(Item, frozen=True, kw_only=True):
    """A Python wheel, built by the project's build backend in a copy of the source tree."""

    directory: RelativePath = field(default=".", name="from")
    """The directory that contains `pyproject.toml` or `setup.py`."""
    copy: dict[RelativePath, BuiltPath] = {}
    """`destination: source`, copied before the wheel is built. A destination is relative to `from`.
    A source is a file or directory in the source tree or under `${{ build_dir }}`."""
    env: dict[Identifier, str] = {}
    """Additional environment variables."""
    settings: dict[str, str] = {}
    """The build backend's `config_settings`."""
    run: tuple[str, ...] = ()
    """A script to run instead of the build backend. It must write one wheel to `$WHEEL_DIR`."""

    def __post_init__(self) -> None:
        if self.run and self.settings:
            raise ValueError("'settings' cannot be combined with 'run', which replaces the backend")


class Test(Item, frozen=True, kw_only=True):
    """A test of the installed package. A script without a key is shorthand for `run`."""

    shorthand: ClassVar[str] = "run"
    run: tuple[str, ...]
    """A bash script, or a list of its lines."""
    files: tuple[RelativePath, ...] = ()
    """Files to copy from `configs/<recipe>/` into the test's working directory."""
    venv: bool = False
    """`true` runs the test in a new virtual environment, with the wheel and its dependencies."""
    trace: bool = True
    """`false` lets the test use ptrace, as a debugger or LeakSanitizer does. It then reruns on
    every build."""


class Package(Item, frozen=True, kw_only=True):
    """A binary package. Its paths are relative to the install prefix."""

    summary: str = ""
    """The description that `doit list` and package managers show."""
    files: tuple[Pattern, ...] = ()
    """The staged files to include. Each file belongs to the first package that matches it."""
    copy: dict[RelativePath, BuiltPath] = {}
    """`destination: source`. A source is a file or directory in the source tree or under `${{
    build_dir }}`."""
    links: dict[RelativePath, str] = {}
    """Symlinks, as `path: target`. The directory part of the path may be a pattern, as in
    `lib/python*/site-packages/demo/libdemo.so`."""
    licenses: tuple[RelativePath, ...] = ()
    """Files of the source tree to install in `share/licenses/<package>/`."""
    fixups: tuple[Fixup, ...] = ()
    """Fixups to apply to the package's files, after all other keys."""
    depends: tuple[Relation, ...] = ()
    """Runtime dependencies, each with an optional version constraint such as `zlib>=1.2`.
    Dependencies in the same variant are built with this package, and extracted for its test."""
    optional_depends: dict[Relation, str] = {}
    """Optional dependencies, as `name: purpose`."""
    provides: tuple[Relation, ...] = ()
    """Additional package names that this package provides."""
    conflicts: tuple[Relation, ...] = ()
    """Packages that cannot be installed together with this package."""
    replaces: tuple[Relation, ...] = ()
    """Packages that this package replaces."""
    needs: tuple[Pattern, ...] = ()
    """Shared libraries that users must provide, although the build has its own copy."""
    test: Test | None = None
    """The test to run after packaging."""


class Resources(Item, frozen=True, kw_only=True):
    """Resource requirements. If less is available, a first build warns and `doit doctor` fails."""

    disk: Size = 0
    """The disk space for the work directory and the cache together."""
    memory: Size = 0
    """The memory for the largest single compile job."""


class RecipeHeader(Item, frozen=True, kw_only=True):
    """The keys of a recipe that are decoded before option values are resolved."""

    name: Name
    """The recipe name."""
    options: dict[Identifier, Option] = {}
    """The recipe's options, by name."""
    variants: dict[Name, dict[Identifier, str]] = {}
    """Option values, by variant name. Each variant has its own work directory. Default: one
    variant, named after the recipe. Use `${{ variant }}` in package names to keep them distinct."""


class Recipe(RecipeHeader, frozen=True, kw_only=True):
    """The top level of `configs/<name>.yaml`."""

    version: Version
    """The upstream version of the software."""
    release: Version = "1"
    """The packaging revision."""
    epoch: int = 0
    """The version epoch for package managers; 0 means no epoch."""
    summary: str = ""
    """The description that `doit list` and package managers show."""
    license: str = ""
    """The license field of the package metadata."""
    homepage: str = ""
    """The homepage URL in the package metadata."""
    sources: tuple[Source, ...]
    """The sources, overlaid in order to form the source tree."""
    prepare: tuple[Patch | DependencyList | Fixup, ...] = ()
    """Patches and fixups, applied in order."""
    toolchain: Toolchain | None = None
    """The compilers and tools."""
    resources: Resources | None = None
    """The disk space and memory that the build requires."""
    build: Build
    """The build system and its configuration."""
    wheel: Wheel | None = None
    """A Python wheel to build."""
    drop: tuple[Pattern, ...] = ()
    """Staged files to exclude from every package."""
    packages: dict[Name, Package] = {}
    """The packages to create, by name. Default: one package with every file, named after the
    variant."""
    distribution_names: dict[FormatName, dict[Relation, tuple[Relation, ...]]] = {}
    """Replacement names for dependencies, by package format and then by dependency. An empty list
    omits the dependency."""
