"""`doit check-unity`: report each source that a unity build compiles or links differently."""

import os
from collections.abc import Sequence

from doit_mlbuild.backends.ninja.backend import NinjaBackend
from doit_mlbuild.backends.unity.check import Difference, UnityCheck
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.execution import process, progress
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError, format_truncated_list


def check_unity_build(plan: Plan) -> None:
    backend, name = plan.backend, f"check-unity-{plan.config.name}"
    assert isinstance(backend, NinjaBackend)
    unity = backend.create_unity_build()
    assert unity
    check, log = UnityCheck(unity), plan.compile.log_path.with_name(f"{name}.log")
    files.create_empty_directory(check.directory)
    files.write_bytes(log, b"")
    runner = CommandRunner(plan.config, plan.workspace, name, log)
    try:
        with progress.show_progress(f"check-unity:{plan.config.name}", log):
            backend.run_side_build(plan.compile.action, runner, check.write_build_file())
        differences = sorted(check.find_differences())
    finally:
        runner.remove_trace()
        files.remove_path(check.directory)
    if differences:
        raise BuildError(
            "the unity build differs from a per-file build",
            backend.section.location,
            _format_differences(plan, differences)
            + "List these sources in 'unity_exclude', and shared variables that never change in "
            "'unity_constants'.",
        )
    source_count = sum(map(len, check.groups))
    print(f"{source_count} sources in {len(check.groups)} groups have the same code as per file")


def _format_differences(plan: Plan, differences: Sequence[Difference]) -> str:
    prefix = plan.workspace.get_relative_path(plan.workspace.src_dir)
    text = "".join(
        f"{prefix}/{each.source}: " * bool(each.source)
        + each.description.replace("{}", format_truncated_list(each.symbols))
        + "\n"
        for each in differences
    )
    env = plan.toolchain.environment.resolve_variables()
    command = [env.get("CXXFILT", "c++filt"), "--no-params"]
    return os.fsdecode(process.run_command(command, env=env, stdin=os.fsencode(text)).stdout)
