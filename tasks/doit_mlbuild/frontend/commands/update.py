"""The update command, which resolves lockfile pins again."""

from collections.abc import Mapping

from doit_mlbuild.engine.step import sort_topologically
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.recipe.lockfile import describe_move
from doit_mlbuild.source.steps.fetch import DownloadStep, FetchStep
from doit_mlbuild.source.steps.git import GitStep
from doit_mlbuild.support.errors import BuildError, format_truncated_list, suggest_name


def update_lockfile(plan: Plan, arguments: Mapping[str, str]) -> None:
    """Update the pin of the source or toolchain `arguments["name"]`, or of every git branch."""
    fetches = {
        step.listed_name or step.short_name: step
        for step in sort_topologically(plan.steps)
        if isinstance(step, FetchStep)
    }
    pinned_names = [
        name
        for name, step in fetches.items()
        if isinstance(step, GitStep) or (isinstance(step, DownloadStep) and step.is_locked)
    ] + [plan.toolchain.kind] * bool(plan.toolchain.conda_specs)
    name = arguments.get("name")
    if name is None:
        repositories = [fetch for fetch in fetches.values() if isinstance(fetch, GitStep)]
        for fetch in repositories:
            print(f"{fetch.short_name}: {_update_commit(fetch, follow_tag=False)}")
        if not repositories:
            print(f"Nothing moved: {plan.config.name} has no git source.")
        if names := [n for n in pinned_names if fetches.get(n) not in repositories]:
            print(f"Left as pinned: {format_truncated_list(names)}. To update one, add name=NAME.")
    elif isinstance(step := fetches.get(name), GitStep):
        print(f"{step.short_name}: {_update_commit(step, follow_tag=True)}")
    elif isinstance(step, DownloadStep):
        print(f"{name}: {step.update_pin()}")
    elif name == plan.toolchain.kind:
        print(f"{name}: {plan.toolchain.update_pin()}")
    else:
        raise BuildError(
            f"name={name} is not a pinned source or the toolchain",
            hint=suggest_name(name, pinned_names),
        )


def _update_commit(step: GitStep, *, follow_tag: bool) -> str:
    source, pinned_commit = step.source, step.commit
    if source.commit and not source.tag:
        return f"the recipe specifies commit {source.commit[:12]}"
    upstream_commit = step.resolve_remote_commit()
    description = (
        f"{step.revision} {describe_move((pinned_commit or '')[:12], upstream_commit[:12])}"
    )
    if upstream_commit == pinned_commit:
        return description
    if pinned_commit and source.tag and (source.commit or not follow_tag):
        return step.describe_moved_tag(upstream_commit)
    step.workspace.lockfile.pin_commit(step.lockfile_key, upstream_commit, replace=True)
    return description
