"""Run a step's commands: traced, with a private HOME and TMPDIR, and with their writes confined."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from doit_mlbuild.engine.config import VariantConfig
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.execution import process, tracer
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError, format_truncated_list

PRIVATE_DIRECTORY_PREFIX = "mlbuild-"
_WRITABLE_CACHES = ("ccache", "distcc", "bazel", "pip")
# Python, ldconfig and Java update these caches if they can.
_OPTIONAL_WRITE_PATTERN = re.compile(r"/__pycache__|^/etc/ld\.so\.cache|^/var/cache/|/hsperfdata_")
_SHARED_HOME_FILES = (".netrc", ".gitconfig", ".pip", ".config/pip")


class OutsideWriteError(BuildError):
    """A command wrote, or tried to write, a path that is not writable for builds."""


class CommandRunner:
    """One execution of one step. Its trace stays on disk until the step succeeds."""

    def __init__(self, config: VariantConfig, workspace: Workspace, name: str, log: Path) -> None:
        self._config, self._workspace, self.log = config, workspace, log
        self.trace_path = workspace.get_trace_path(name)
        self.stat_is_read = False  # set it if a command may skip work by comparing mtimes
        self.is_tracked: Callable[[str], bool] = lambda _: False  # for paths in the work directory
        self.search_path = ""  # the PATH of its commands
        self._scratch_directories: list[str] = []
        self._writable_paths: list[str | Path] = []
        self._last_command: tuple[Sequence[str], Path, dict[str, str]] | None = None

    @cached_property
    def accesses(self) -> tracer.FileAccesses:
        """Of the commands so far. Before the first, those of an interrupted or failed execution."""
        return self._workspace.read_trace(self.trace_path)

    @cached_property
    def private_directory(self) -> Path:
        """Outside the project, so that its path is short and needs no quoting."""
        self.remove_trace()
        directory = Path(tempfile.mkdtemp(prefix=PRIVATE_DIRECTORY_PREFIX))
        self.add_scratch_directory(directory)
        self.trace_path.parent.mkdir(parents=True, exist_ok=True)
        self._private_link.symlink_to(directory)  # so that it is removed even after a kill
        for name in ("tmp", "home/.config"):
            (directory / name).mkdir(parents=True)
        for name in _SHARED_HOME_FILES:
            if os.path.exists(original := os.path.expanduser(f"~/{name}")):
                (directory / "home" / name).symlink_to(original)
        return directory

    def add_scratch_directory(self, directory: str | Path) -> None:
        """Let the commands write under `directory`, whose files are not inputs."""
        self._scratch_directories += [str(directory), os.path.realpath(directory)]

    def run_command(
        self, arguments: Sequence[str], cwd: Path, env: Mapping[str, str], *, trace: bool = True
    ) -> None:
        """Run `arguments` in `cwd`, appending to the log. Raise BuildError if it fails."""
        from doit_mlbuild.execution import sandbox

        workspace, private = self._workspace, self.private_directory
        defaults = {"HOME": f"{private}/home", "TMPDIR": f"{private}/tmp"}
        defaults["PIP_CACHE_DIR"] = f"{workspace.cache_dir}/pip"
        self.search_path = env["PATH"]
        if not (cwd == workspace.root or cwd.is_relative_to(workspace.work_dir)):  # a fixup's files
            self.add_scratch_directory(cwd)
        self._writable_paths = writable = self._list_writable_paths({**defaults, **env})
        launcher = [str(workspace.install_trace_script()), str(self.trace_path)] if trace else []
        run = partial(process.run_command, cwd=cwd, env=defaults | {**env}, log=self.log)
        self._last_command = (arguments, cwd, defaults | {**env})
        self.write_debug_shell(cwd)
        vars(self).pop("accesses", None)
        try:
            sandbox.call_confined(
                partial(run, arguments, launcher=launcher), writable, workspace.root
            )
        except BuildError as error:
            self.reject_outside_writes(self.accesses.denied, error.hint)
            raise
        if not sandbox.get_restricted_access():
            writable.append(tempfile.gettempdir())
            self.reject_outside_writes(self.accesses.written)

    def run_script(
        self, script: str, cwd: Path, env: Mapping[str, str], *, trace: bool = True
    ) -> None:
        self.run_command(process.create_script_command(script), cwd, env, trace=trace)

    def write_debug_shell(self, cwd: Path, initial_files: Path | None = None) -> None:
        """Write the script that repeats the last command in `cwd`, or a copy of `initial_files`."""
        from doit_mlbuild.execution import debug_shell

        if self._last_command:
            arguments, _, env = self._last_command
            debug_shell.write_script(
                self.log.with_suffix(".sh"), arguments, cwd, env, initial_files
            )

    def remove_unusable_debug_shell(self) -> None:
        if not (self._last_command and self._last_command[1].exists()):
            self.log.with_suffix(".sh").unlink(missing_ok=True)

    def create_scratch_directory(self, suffix: str) -> Path:
        """Return an empty directory that outlasts a failure, for the debug shell."""
        return self._workspace.create_scratch_directory(f"{self.trace_path.name}-{suffix}")

    def collect_inputs(self, accesses: tracer.FileAccesses | None = None) -> dict[str, str]:
        """Return the inputs that `accesses` shows, by default those of this runner's commands."""
        from doit_mlbuild.engine import discovery

        return discovery.collect_inputs(
            self._workspace,
            accesses or self.accesses,
            is_tracked=self.is_tracked,
            stat_is_read=self.stat_is_read,
            search_path=self.search_path,
            temporary_directories=[
                *self._scratch_directories,
                *map(str, self._list_recipe_paths()),
                *([os.readlink(self._private_link)] if self._private_link.is_symlink() else []),
            ],
        )

    def reject_outside_writes(self, paths: Iterable[str], output: str = "") -> None:
        """Raise an error, with the command's `output`, if any of `paths` is not writable."""
        prefixes = tuple(f"{e}/" for p in self._writable_paths for e in (p, os.path.realpath(p)))
        outside = [
            path
            for path in paths
            if path[0] == "/"
            # Installers try to create or chmod each existing parent, and accept the refusal.
            and not (f"{path}/".startswith(prefixes) or os.path.isdir(path))
            and not _OPTIONAL_WRITE_PATTERN.search(path)
        ]
        if outside:
            raise OutsideWriteError(
                f"the build writes outside its directories: {format_truncated_list(outside)}",
                self._config.recipe.build.location,
                f"{output}\nAn install command must honor DESTDIR. To allow a path, list it under "
                "'build.writable'.".lstrip("\n"),
            )

    def remove_private_directory(self) -> None:
        if self._private_link.is_symlink():
            files.remove_path(os.readlink(self._private_link))

    def remove_trace(self) -> None:
        self.remove_private_directory()
        for suffix in (".private", ".start", ""):
            files.remove_path(f"{self.trace_path}{suffix}")

    @property
    def _private_link(self) -> Path:
        return Path(f"{self.trace_path}.private")

    def _list_recipe_paths(self) -> list[Path]:
        paths = self._config.recipe.build.writable
        return [Path(os.path.abspath(self._workspace.root / os.path.expanduser(p))) for p in paths]

    def _list_writable_paths(self, env: Mapping[str, str]) -> list[str | Path]:
        workspace, remote = self._workspace, self._config.settings.ccache_remote
        caches = [workspace.cache_dir / name for name in _WRITABLE_CACHES]
        caches += [Path(env["PIP_CACHE_DIR"]), *[Path(remote[5:])] * remote.startswith("file:")]
        for directory in caches:
            files.try_create_directory(directory)
        own: list[str | Path] = [workspace.work_dir, *self._scratch_directories]
        return [*own, *caches, *self._list_recipe_paths(), "/dev", "/proc"]
