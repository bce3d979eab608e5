"""The interface between a build system and the configure, compile and stage steps."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from doit_mlbuild.backends.build_directory import BuildDirectory
from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.build_log import CompileStatistics
from doit_mlbuild.engine.package_cache.cache import PackageCache
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.source.steps.update_tree import SourceStep
from doit_mlbuild.toolchain.environment import WORK_DIR
from doit_mlbuild.toolchain.step import ToolchainStep

if TYPE_CHECKING:
    from doit_mlbuild.backends.compilers.include_directories import IncludeDirectories

DESTINATION = f"{WORK_DIR}/.state/scratch/stage"  # the DESTDIR of the stage step


class Backend(ABC):
    """Each `run_*` method receives what the matching `describe_*` method returned."""

    programs: tuple[str, ...] = ()
    conda_packages: tuple[str, ...] = ()  # added to the recipe's own
    configure_records: tuple[str, ...] = ()  # what `run_configure` writes to `state_dir`
    supports_dry_run = False
    builds_in_source = False  # the build directory is a copy of the source tree

    def __init__(self, source: SourceStep, toolchain: ToolchainStep, section: Any) -> None:
        """`section` is this build system's section of the recipe."""
        self.config, self.workspace = source.config, source.workspace
        self.source, self.tree, self.toolchain = source, source.tree, toolchain
        self.section = section
        self.state_dir = self.workspace.state_dir / "build"
        self.build_directory = BuildDirectory(
            self.workspace.build_dir, self.state_dir, with_git=self.builds_in_source
        )
        self.workspace.indexes.append(self.build_directory.index)
        self.statistics = CompileStatistics()

    @cached_property
    def package_cache(self) -> PackageCache:
        return PackageCache(self.config.settings, self.workspace.cache_dir, self.workspace.root)

    @cached_property
    def include_directories(self) -> "IncludeDirectories":
        from doit_mlbuild.backends.compilers.include_directories import IncludeDirectories

        defaults, env = (
            self.toolchain.tools.include_directories,
            self.toolchain.environment.resolve_variables(),
        )
        return IncludeDirectories(self.workspace, self.state_dir / "includes.json", defaults, env)

    @abstractmethod
    def describe_configure(self) -> ActionSpec: ...

    @abstractmethod
    def describe_compile(self) -> ActionSpec: ...

    def describe_install(self) -> ActionSpec:
        return ActionSpec()

    @abstractmethod
    def run_configure(self, action: ActionSpec, runner: CommandRunner) -> None:
        """Configure as if for the first time."""

    @abstractmethod
    def run_compile(self, action: ActionSpec, runner: CommandRunner) -> dict[str, str]:
        """Return the states of the inputs outside src/ that `runner`'s own trace does not show."""

    @abstractmethod
    def run_install(self, action: ActionSpec, runner: CommandRunner) -> str:
        """Install under `DESTINATION`, which exists and is empty. Return the install prefix."""

    def run_dry_run(self, action: ActionSpec, runner: CommandRunner) -> None:
        """Analyze the compile `action` and fetch its dependencies, if `supports_dry_run`."""
        raise NotImplementedError

    @abstractmethod
    def get_configuration(self) -> Mapping[str, str]:
        """Return the states of the files that configure generated and that can affect outputs."""

    def list_configured_files(self) -> Collection[str]:
        """Return the generated files that only configure can restore."""
        return ()

    def list_source_directories(self) -> list[Path]:
        """Return what relative paths in diagnostics may refer to, besides the build directory."""
        return []

    def list_destination_patterns(self) -> list[str]:
        """Return patterns for the paths, other than `DESTINATION`, that served as DESTDIR."""
        return []

    def may_create_source(self, path: str) -> bool:
        """Return False if it is certain that the compile phase does not create `path` in src/."""
        return not self.builds_in_source

    def list_written_paths(self, phase: str) -> Collection[str]:
        """Return the absolute paths that the latest `phase`, configure or compile, has written."""
        return self.workspace.read_trace(
            self.workspace.get_trace_path(f"{phase}-{self.config.name}")
        ).written

    def remove_outputs(self) -> None:
        self.workspace.set_outputs_current(True)
        self.build_directory.remove_all()
