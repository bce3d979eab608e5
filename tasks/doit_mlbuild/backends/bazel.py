"""The Bazel backend, with an output base for each variant and a shared repository cache.

Bazel tracks its workspace itself, but not what its actions read outside it. So it runs in batch
mode, where the tracer sees every action, and a change to such a file cleans the output base.
"""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.backends.compilers import launchers, wrappers
from doit_mlbuild.backends.in_source import InSourceBackend
from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.inputs import CPU, MODIFIED_DURING_BUILD, UNTRACED, digest_cpu_features
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.execution import process
from doit_mlbuild.recipe import model
from doit_mlbuild.support import console, files, manifest
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.manifest import Manifest
from doit_mlbuild.support.secrets import redact_secrets

_OUTPUT_DIRECTORY = "bazel-bin"
_OUT_OF_MEMORY_PATTERN = r"Killed|\(Exit 137\)|out of memory|Server terminated abruptly"
_CONNECT_TIMEOUT_SECONDS = 3


class BazelBackend(InSourceBackend):
    programs = ("bazel",)
    supports_dry_run = True
    section: model.Bazel

    def describe_compile(self) -> ActionSpec:
        debug = ["--copt=-g", "--strip=never"] if self.config.settings.symbols == "package" else []
        command = ["bazel", "build", "--symlink_prefix=/", *debug, *self.section.args]
        return ActionSpec({}, {"build": [*command, "--", *self.section.targets]}, self.environment)

    def run_dry_run(self, action: ActionSpec, runner: CommandRunner) -> None:
        self._prepare_output_base(action, runner)
        self._run_bazel(action, runner, "--nobuild")

    def run_compile(self, action: ActionSpec, runner: CommandRunner) -> dict[str, str]:
        previous = manifest.get_subtree(self.build_directory.current_manifest, _OUTPUT_DIRECTORY)
        inputs = self._prepare_output_base(action, runner)
        events = self.state_dir / "events.json"
        options = [
            f"--explain={runner.log.with_name('bazel-explain.log')}",
            "--verbose_explanations",
        ]
        try:
            self._run_bazel(action, runner, *options, f"--build_event_json_file={events}")
            self._copy_outputs(dict(_read_outputs(events)), previous)
        finally:
            events.unlink(missing_ok=True)  # it contains the environment
        inputs |= runner.collect_inputs()
        files.save_record(self._output_base / "mlbuild-inputs", inputs)
        self._record_outputs()
        # An action that the remote cache served was not traced.
        uses_remote = bool(self.config.settings.bazel_remote_cache)
        return inputs | ({UNTRACED: MODIFIED_DURING_BUILD} if uses_remote else {})

    def run_install(self, action: ActionSpec, runner: CommandRunner) -> str:
        """Bazel installs nothing. Packages copy from bazel-bin."""
        return "/usr"

    def remove_outputs(self) -> None:
        self._remove_output_base()
        super().remove_outputs()

    def install_wrappers(self, action: ActionSpec) -> dict[str, str]:
        """Wrap `bazel` to add the startup options, since configure scripts call it too."""
        command = [
            self.toolchain.tools.programs["bazel"],
            f"--output_user_root={self.workspace.cache_dir}/bazel/installs",
            f"--output_base={self._output_base}",
            "--batch",
        ]
        # If the program is Bazelisk, it would download Bazel into each step's private HOME.
        downloads = shlex.quote(f"{self.workspace.cache_dir}/bazel/bazelisk")
        script = f'BAZELISK_HOME=${{BAZELISK_HOME:-{downloads}}} exec {shlex.join(command)} "$@"\n'
        wrappers.write_wrapper(self.state_dir / "bin" / "bazel", script)
        env = action.environment.resolve_variables()
        # Old versions read these only in upper case, and reject a trailing slash.
        proxies = {
            name.upper(): value.rstrip("/")
            for name in ("http_proxy", "https_proxy", "no_proxy")
            if (value := env.get(name.upper()) or env.get(name))
        }
        return proxies | {"PATH": f"{self.state_dir}/bin:{env['PATH']}"}

    @property
    def _output_base(self) -> Path:
        return self.workspace.work_dir / "bazel"

    def _remove_output_base(self) -> None:
        if self._output_base.exists():
            files.remove_path(self._output_base / "mlbuild-identity")
            files.remove_path(self._output_base)

    def _store_sources(self) -> Manifest:
        """Omit the bazel-* links of a checkout, which point to another build's outputs."""
        sources = super()._store_sources().items()
        return {p: s for p, s in sources if not (p.startswith("bazel-") and manifest.is_link(s))}

    def _prepare_output_base(self, action: ActionSpec, runner: CommandRunner) -> dict[str, str]:
        """Clean the output base if an input has changed. Return the inputs of what it holds."""
        self._restore_copy(self._store_sources(), self.get_configuration(), _OUTPUT_DIRECTORY)
        digest = self.toolchain.tools.compiler_digest
        identity = files.digest_value([digest, str(self.workspace.work_dir), "traced"])
        identity_path = self._output_base / "mlbuild-identity"
        runner.stat_is_read, runner.search_path = (
            True,
            action.environment.resolve_variables()["PATH"],
        )
        stored = files.load_record(self._output_base / "mlbuild-inputs", dict[str, str])
        inputs = runner.collect_inputs() | (stored or {})  # with those of a killed or failed run
        if (
            files.load_record(identity_path, str) != identity
            or stored is None
            or self.workspace.find_modified_inputs(inputs)
        ):
            self._remove_output_base()
            # Nothing shows whether an action uses -march=native.
            inputs = {CPU: digest_cpu_features()}
            files.save_record(identity_path, identity)
        files.save_record(self._output_base / "mlbuild-inputs", inputs)
        return inputs

    def _run_bazel(self, action: ActionSpec, runner: CommandRunner, *options: str) -> None:
        """Run the action's command with `options`, which must not affect its outputs."""
        build_dir, env = self.workspace.build_dir, action.environment.resolve_variables()
        options += (f"--repository_cache={self.workspace.cache_dir}/bazel/repositories",)
        options += tuple(get_remote_cache_options(self, env))
        # Bazel must not treat the last build's outputs as sources.
        outputs, hidden_outputs = build_dir / _OUTPUT_DIRECTORY, self.state_dir / _OUTPUT_DIRECTORY
        files.remove_path(hidden_outputs)
        outputs.mkdir(exist_ok=True)
        outputs.rename(hidden_outputs)
        try:
            self._run_within_memory(action, options, env | self.install_wrappers(action), runner)
        finally:
            files.remove_path(outputs)
            hidden_outputs.rename(outputs)
            files.remove_empty_parents(build_dir, f"{_OUTPUT_DIRECTORY}/-")

    def _run_within_memory(
        self,
        action: ActionSpec,
        options: Iterable[str],
        env: Mapping[str, str],
        runner: CommandRunner,
    ) -> None:
        """Halve the job count after each out-of-memory failure. The recipe's options win."""
        job_count = self.config.settings.jobs
        program, verb, *arguments = map(action.environment.resolve_text, action.commands["build"])
        with launchers.acquire_exclusive(self) as memory:
            while True:
                limits = [
                    f"--jobs={job_count}",
                    self._get_memory_option(env, memory >> 20, job_count),
                ]
                command = [program, verb, *limits, *options, *arguments]
                try:
                    runner.run_command(command, self.workspace.build_dir, env)
                    return
                except BuildError as error:
                    if job_count == 1 or not re.search(_OUT_OF_MEMORY_PATTERN, error.hint):
                        raise
                job_count //= 2
                console.log_notice(f"Bazel ran out of memory; retrying with jobs={job_count}")

    def _get_memory_option(self, env: Mapping[str, str], megabytes: int, job_count: int) -> str:
        """Return the memory limit in the syntax of this Bazel version, one of three."""
        cache_path = self._output_base / "mlbuild-help"
        if (supported := files.load_record(cache_path, list[str])) is None:
            query = ["bazel", "help", "build", "--short"]
            result = process.run_command(
                query,
                cwd=self.workspace.build_dir,
                env={**env, "HOME": str(self.state_dir)},
                check=False,
            )
            supported = re.findall(r"--\w*ram_\w+", process.decode_output(result))
            files.save_record(cache_path, supported)
        if "--local_ram_resources" in supported:
            return f"--local_ram_resources={megabytes}"
        if "--ram_utilization_factor" in supported:
            return f"--local_resources={megabytes},{job_count},1"
        return f"--local_resources=memory={megabytes}"

    def _copy_outputs(self, origins: Mapping[str, str], previous: Manifest) -> None:
        """Copy this build's outputs only: Bazel's own bazel-bin keeps those of earlier builds."""
        index, root = self.workspace.file_index, self.workspace.build_dir / _OUTPUT_DIRECTORY
        expected = {name: index.get_file_state(origin) for name, origin in origins.items()}
        changes = manifest.diff_manifests(previous, expected)
        for name in changes:
            files.remove_path(root / name)
            files.remove_empty_parents(root, name)
        for name, state in changes.items():
            if manifest.is_file(state):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(origins[name], root / name)
                (root / name).chmod(manifest.get_mode(state))


def _read_outputs(events: Path) -> Iterator[tuple[str, str]]:
    """Yield the name under bazel-bin and the path of each target's files and runfiles."""
    with events.open("rb") as lines:
        file_sets = [json.loads(line).get("namedSetOfFiles", {}) for line in lines]
    for file in (file for each in file_sets for file in each.get("files", ()) if "uri" in file):
        name, path = file["name"], unquote(file["uri"].removeprefix("file://"))
        if os.path.isfile(path):
            yield name, path
        yield from _walk_files(path, name)
        output_root = path.removesuffix(name)
        for runfile, link in _walk_files(f"{path}.runfiles", f"{name}.runfiles"):
            yield runfile, link
            # Packaging scripts also read a generated runfile at its own path in bazel-bin.
            if os.path.islink(link) and (target := os.readlink(link)).startswith(output_root):
                yield target.removeprefix(output_root), target


def _walk_files(root: str, name: str) -> Iterable[tuple[str, str]]:
    for directory, _, children in os.walk(root, followlinks=True):
        for path in (f"{directory}/{child}" for child in children):
            if path != f"{root}/MANIFEST":  # which contains absolute paths
                yield name + path.removeprefix(root), path


def get_remote_cache_options(backend: Backend, env: Mapping[str, str]) -> list[str]:
    settings = backend.config.settings
    url = settings.bazel_remote_cache
    if not url or settings.network.offline:
        return []
    # Bazel keys an action on its PATH, where the wrapper's directory would name the project.
    path_option = f"--action_env=PATH={env['PATH']}"
    if not _is_reachable(url):  # Bazel fails if a gRPC server is down
        notice = f"bazel_remote_cache: {redact_secrets(url)} is unreachable; building without it"
        console.log_notice(notice)
        return [path_option]
    headers = list(_scan_system_headers(backend))
    host_digest = files.digest_value([backend.toolchain.tools.compiler_digest, headers])
    return [
        path_option,
        f"--remote_cache={url}",
        f"--remote_default_exec_properties=mlbuild={host_digest}",
        f"--remote_upload_local_results={str(settings.upload).lower()}",
        "--experimental_guard_against_concurrent_changes",
        # Otherwise, with a gRPC cache, the event file names each output by its remote URI.
        "--nobuild_event_json_file_path_conversion",
        "--remote_download_outputs=all",  # Bazel 7 leaves runfiles in the cache by default
    ]


def _is_reachable(url: str) -> bool:
    import socket

    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme.endswith("s") else 80)
        socket.create_connection((parts.hostname, port), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True


def _scan_system_headers(backend: Backend) -> Iterator[tuple[str, str]]:
    """Yield the path and state of each header that an action may read without declaring it."""
    workspace = backend.workspace
    for root in backend.toolchain.tools.include_directories:
        for directory, _, names in sorted(
            () if workspace.is_toolchain_path(root) else os.walk(root)
        ):
            for path in sorted(f"{directory}/{name}" for name in names):
                yield path.removeprefix(root), workspace.get_file_state(path)
