"""The install and uninstall commands, for a package and its dependencies from the same variant."""

import os
import shutil
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from doit_mlbuild.engine.step import sort_topologically
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.packaging import metadata, tar
from doit_mlbuild.packaging.install_database import (
    InstallDatabase,
    InstalledPackage,
    get_staging_path,
    open_install_database,
)
from doit_mlbuild.packaging.install_layout import InstallLayout, find_interpreter, get_destination
from doit_mlbuild.packaging.steps.package import PackageStep
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError


def get_prefix(arguments: Mapping[str, str]) -> Path:
    if not arguments.get("prefix"):
        raise BuildError("missing argument prefix=DIR, the installation directory")
    return Path(os.path.abspath(os.path.expanduser(arguments["prefix"])))


def list_packages_to_install(plan: Plan, name: str, arguments: Mapping[str, str]) -> list[str]:
    """Return `name`, then the installed dependents that must change to its version with it."""
    installed = InstallDatabase(get_prefix(arguments)).packages if arguments.get("prefix") else {}
    version = metadata.create_metadata(plan.config, name, plan.packages[name].spec).full_version
    names = [name]
    for queued_name in names:
        updated_names = {
            package.package_name for package in plan.list_installed_archives(queued_name)
        }
        names += [
            dependent
            for dependent, record in installed.items()
            if dependent in plan.packages and dependent not in names
            if record.version != version and updated_names.intersection(record.depends)
        ]
    return names


def install_packages(plan: Plan, names: list[str], arguments: Mapping[str, str]) -> None:
    """Install `names` and their dependencies. Only `names[0]` is marked as requested."""
    prefix = get_prefix(arguments)
    scratch_directory = plan.workspace.create_scratch_directory(f"install-{names[0]}")
    packages = [
        package
        for name in names
        for package in plan.list_installed_archives(name)
        if package.result.value.files
    ]
    python = find_interpreter(prefix, arguments.get("python"))
    links = {
        get_destination(path, python): manifest.get_value(state)
        for package in packages
        for path, state in package.result.value.files.items()
        if manifest.is_link(state)
    }
    with open_install_database(prefix) as database:
        resolver = database.create_resolver((each.package_name for each in packages), links)
        layouts = {
            each: InstallLayout(
                prefix, python, each, resolver, scratch_directory / each.package_name
            )
            for each in dict.fromkeys(packages)
        }
        old_records = database.packages
        new_records = {
            package.package_name: _create_record(
                package, old_records, requested=package is packages[0]
            )
            for package in layouts
        }
        replaced_names = {
            metadata.parse_relation(relation).name
            for package in layouts
            for relation in package.spec.replaces
        }
        retained_records = {
            name: record
            for name, record in old_records.items()
            if name not in replaced_names and _get_debug_parent(name, record) not in new_records
        }
        final_records = _exclude_orphans(retained_records | new_records, new_records)
        removals = dict.fromkeys(old_records.keys() - final_records.keys())
        _check_relations(final_records, new_records.keys() | removals.keys())
        additions = {
            package.package_name: (new_records[package.package_name], layout.installed_manifest)
            for package, layout in layouts.items()
        }
        summary = database.apply_changes(
            removals | additions, partial(_stage_files, prefix, layouts)
        )
    files.remove_path(scratch_directory)
    print(f"installed {', '.join(new_records)} in {prefix}: {summary}")
    if libraries := {
        name for package in layouts for name in package.result.value.external_libraries
    }:
        print(f"External libraries required at run time: {', '.join(sorted(libraries))}")


def uninstall_package(name: str, arguments: Mapping[str, str]) -> None:
    prefix = get_prefix(arguments)
    if name not in InstallDatabase(prefix).packages:
        raise BuildError(f"{name} is not installed in {prefix}")
    with open_install_database(prefix) as database:
        final_records = _exclude_orphans(
            {other: record for other, record in database.packages.items() if other != name}, ()
        )
        _check_relations(final_records, [name])
        removals = dict.fromkeys(other for other in database.packages if other not in final_records)
        print(
            f"uninstalled {', '.join(removals)} from {prefix}: {database.apply_changes(removals)}"
        )


def _stage_files(
    prefix: Path, layouts: Mapping[PackageStep, InstallLayout], required_destinations: set[str]
) -> None:
    for package, layout in layouts.items():
        # By archive member: the staging path and the state of each file that has its content.
        targets: dict[str, dict[Path, str]] = {}
        for path, destination in layout.destinations.items():
            if destination not in required_destinations:
                continue
            state = layout.installed_manifest[destination]
            files.remove_path(staging_path := get_staging_path(prefix / destination))
            if manifest.is_link(state):
                staging_path.symlink_to(manifest.get_value(state))
            elif rewritten := layout.rewritten_files.get(path):
                shutil.copyfile(rewritten, staging_path)
                staging_path.chmod(manifest.get_mode(state))
            else:
                member = package.result.value.hard_links.get(path, path)
                first = layout.destinations[member]
                if first in required_destinations or member in layout.rewritten_files:
                    targets.setdefault(member, {})[staging_path] = state
                else:  # it is installed, and unmodified
                    _link_file(prefix / first, staging_path)
        for member, stream in tar.iterate_files(package.archive, targets):
            first_path, *others = targets[member]
            with first_path.open("wb") as output:
                shutil.copyfileobj(stream, output, 1 << 20)
            first_path.chmod(manifest.get_mode(targets[member][first_path]))
            for other in others:
                _link_file(first_path, other)


def _link_file(source: Path, target: Path) -> None:
    is_same_device = target.parent.stat().st_dev == source.stat().st_dev
    (os.link if is_same_device else shutil.copy)(source, target)


def _create_record(
    package: PackageStep, old_records: Mapping[str, InstalledPackage], *, requested: bool
) -> InstalledPackage:
    package_metadata = metadata.create_metadata(package.config, package.package_name, package.spec)
    relations, recipe_packages = package_metadata.relations, package.config.recipe.packages
    return InstalledPackage(
        package_metadata.full_version,
        [relation.name for relation in relations["depends"] if relation.name in recipe_packages],
        [relation.name for relation in relations["conflicts"] if not relation.operator],
        requested
        or (package.package_name in old_records and old_records[package.package_name].is_requested),
    )


def _get_debug_parent(name: str, record: InstalledPackage) -> str | None:
    """Return the package whose symbols `name` contains, or None if it is not a debug package."""
    parent = name.removesuffix("-debug")
    return parent if record.depends == [parent] and not record.is_requested else None


def _exclude_orphans(
    records: dict[str, InstalledPackage], new_names: Collection[str]
) -> dict[str, InstalledPackage]:
    """Return the requested and new `records`, their dependencies, and their debug packages."""
    reachable_names = sort_topologically(
        (name for name in records if records[name].is_requested or name in new_names),
        lambda name: [dependency for dependency in records[name].depends if dependency in records],
    )
    return {
        name: record
        for name, record in records.items()
        if name in reachable_names or _get_debug_parent(name, record) in reachable_names
    }


def _check_relations(
    records: Mapping[str, InstalledPackage], changed_names: Collection[str]
) -> None:
    for name, record in records.items():
        for other in records.keys() & set(record.conflicts) - {name}:
            raise BuildError(f"{name} conflicts with {other}", hint="Uninstall one of them first.")
        for dependency in (other for other in record.depends if other in changed_names):
            if dependency not in records or records[dependency].version != record.version:
                raise BuildError(
                    f"{name} requires {dependency} {record.version}",
                    hint=f"Uninstall {name} first.",
                )
