"""The package step: write the .tar.zst of a package's audited files."""

import posixpath
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.backends.staging import SITE_PACKAGES_PATTERN, SystemLayout
from doit_mlbuild.engine.action import ActionSpec, Environment
from doit_mlbuild.engine.inputs import MODIFIED_DURING_BUILD
from doit_mlbuild.engine.step import StepResult
from doit_mlbuild.packaging import elf, references, static_library, tar
from doit_mlbuild.packaging.audit import Auditor, describe_audit
from doit_mlbuild.packaging.contents import PackageContents
from doit_mlbuild.packaging.selection import PackageSet, Selection, check_copies
from doit_mlbuild.packaging.steps.artifact import ArtifactStep
from doit_mlbuild.recipe import model
from doit_mlbuild.source.fixups import check_syntax
from doit_mlbuild.support import console, files, globs, manifest
from doit_mlbuild.support.errors import BuildError, attach_location, format_truncated_list

_SYSTEM_LIBRARY_PATTERN = r"(ld-linux.*|ld64|lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+))\.so"
_OBJCOPY_VARIABLES = ("PATH", "LANG", "LD_LIBRARY_PATH", "OBJCOPY", "SOURCE_DATE_EPOCH")


class PackageResult(Struct):
    files: manifest.Manifest
    external_libraries: list[str] = []  # which the user must provide
    run_paths: dict[str, list[str]] = {}  # by binary
    site_directories: list[str] = []  # its site-packages directories
    hard_links: dict[str, str] = {}  # by path, the member that has its content
    layout: SystemLayout = SystemLayout()


class PackageStep(ArtifactStep[PackageResult]):
    kind = "package"
    value_type = PackageResult
    version = 2

    def __init__(self, packages: PackageSet, name: str, suffix: str = "") -> None:
        stage, config = packages.stage, packages.stage.config
        recipe, workspace = config.recipe, stage.workspace
        self.package_name, self.spec = name + suffix, recipe.packages[name]
        self.stem = f"{self.package_name}-{recipe.version}-{recipe.release}-{config.arch}"
        is_published = "tar" in config.settings.formats
        directory = workspace.root / "dist" if is_published else workspace.work_dir / "packages"
        self.archive = directory / f"{self.stem}.tar.zst"
        doc = f"Write {workspace.get_relative_path(self.archive)}"
        super().__init__(stage.backend, self.package_name, doc, [*stage.build_steps, stage])
        self._packages, self._name = packages, name
        self.wheel = packages.wheel if name == packages.wheel_owner else None
        if packages.wheel and name in packages.wheel_users:
            self.select.dependencies.append(packages.wheel)
        if any(isinstance(fixup, model.Sed) for fixup in self.spec.fixups):
            self.required_programs = ("sed",)

    def get_target_paths(self) -> list[Path]:
        return [self.archive]

    def get_artifact_path(self, file_name: str) -> Path:
        return self.archive

    def check_before_compile(self) -> None:
        check_copies(self.backend, self._packages.list_copy_rules(self._name), self.spec.location)
        for fixup in self.spec.fixups:
            check_syntax(fixup)

    def describe_selection(self) -> ActionSpec:
        return ActionSpec({"the packaging rules": self._packages.rules_digest})

    def select_inputs(self) -> Selection:
        return self._packages.select_files(self._name)

    def describe_action(self) -> ActionSpec:
        fixups = [[type(f).__name__, f.get_explicit_fields("name")] for f in self.spec.fixups]
        inputs = {"'needs'": " ".join(self.spec.needs), "the fixups": files.digest_value(fixups)}
        full = self.backend.toolchain.environment
        variables = {k: v for k, v in full.variables.items() if k in _OBJCOPY_VARIABLES}
        return ActionSpec(
            inputs | describe_audit(self.backend.toolchain),
            environment=Environment(variables, full.placeholder_values),
            output_paths=[self.workspace.get_relative_path(self.archive)],
        )

    def build_artifact(self, action: ActionSpec, selection: Selection) -> StepResult[PackageResult]:
        workspace = self.workspace
        scratch = workspace.create_scratch_directory(self.file_stem)
        contents = PackageContents(workspace, self.package_name, selection)
        for pattern in self.spec.files:
            if not globs.select_paths(contents.files, [pattern]):
                notice = f"'{pattern}' gives {self.package_name} no file"
                console.log_notice(f"{self.spec.location}: {notice}")
        contents.apply_fixups(self.spec.fixups, scratch / "fixups", self.runner)
        env = action.environment.resolve_variables()
        auditor = Auditor(self.backend.toolchain, env, selection.context | contents.files)
        with attach_location(self.spec.location):
            value = self._process_binaries(contents, auditor, scratch / "binaries")
        contents.update_wheel_records(scratch / "records")
        value.hard_links = self._keep_hard_links(contents, selection)
        value.layout = selection.layout
        if contents.files:
            with workspace.write_artifact(self.name, self.archive) as output:
                tar.write_archive(output, contents.files, contents.origins, value.hard_links)
        else:
            workspace.remove_artifacts([self.name])
        files.remove_path(scratch)
        result = self.create_file_result(self.archive, value)
        # A file copied from the source tree may have been edited since it was selected.
        result.discovered_inputs = {
            origin: MODIFIED_DURING_BUILD
            for path, origin in selection.origins.items()
            if origin.startswith(f"work/{self.config.name}/src/")
            and manifest.is_file(state := selection.files[path])
            and workspace.file_index.get_file_state(origin) != state
        }
        return result

    def _keep_hard_links(self, contents: PackageContents, selection: Selection) -> dict[str, str]:
        """Return the selection's hard links that the fixups and the audit have left identical."""
        links, copies = {}, []
        first_paths: dict[tuple[str, str], str] = {}
        groups = {first: first for first in selection.hard_links.values()} | selection.hard_links
        for path in sorted(groups.keys() & contents.files.keys()):
            first = first_paths.setdefault((groups[path], contents.files[path]), path)
            if first != path:
                links[path] = first
            elif path != groups[path] and groups[path] in contents.files:
                copies.append(path)
        if copies:
            console.log_notice(
                f"{self.spec.location}: the hard link {format_truncated_list(copies)} is stored "
                "as a copy, since a fixup, its run path or its debug link made it differ"
            )
        return links

    def _audit_references(self, contents: PackageContents) -> None:
        workspace, tree = self.workspace, contents.files
        references.check_links(workspace, tree)
        directories = manifest.collect_directories(tree)
        # A copied link's target was in the build directory, and is packaged only if copied too.
        for path, state in ((p, s) for p, s in tree.items() if manifest.is_link(s)):
            target = manifest.join_path(posixpath.dirname(path), manifest.get_value(state))
            origin = contents.origins.get(path)
            if (
                origin
                and origin.is_relative_to(workspace.build_dir)
                and not (target[0] == "/" or target in tree or target in directories)
                and target not in self.select.result.value.context
            ):
                notice = (
                    f"{path} links to {manifest.get_value(state)}, which {self.package_name} lacks"
                )
                console.log_notice(f"{self.spec.location}: {notice}")
        wheel_files = self.wheel.result.value if self.wheel else {}  # the wheel step checked them
        paths = (p for p, s in tree.items() if manifest.is_file(s) and wheel_files.get(p) != s)
        origins = {path: contents.origins[path] for path in paths}
        references.check_contents(workspace, self.package_name, origins, self.spec.location)

    def _process_binaries(
        self, contents: PackageContents, auditor: Auditor, output_directory: Path
    ) -> PackageResult:
        """Replace each binary of `contents` with its audited and stripped copy."""
        run_paths, strip = {}, self.config.settings.symbols != "keep"
        required_by: dict[str, str] = {}
        for path, binary in _iterate_binaries(contents):
            origin, target = contents.origins[path], output_directory / path
            run_paths[path] = auditor.finalize_binary(path, binary, origin, target, strip=strip)
            contents.replace_file(path, target)
            required_by |= dict.fromkeys(auditor.find_missing_libraries(binary), path)
        for path in globs.select_paths(contents.files, ["**/*.a"]):
            if manifest.is_file(contents.files[path]) and static_library.is_archive(
                contents.origins[path]
            ):
                (target := output_directory / path).parent.mkdir(parents=True, exist_ok=True)
                static_library.normalize_headers(shutil.copyfile(contents.origins[path], target))
                contents.replace_file(path, target)
        external = {name for name in required_by if not re.match(_SYSTEM_LIBRARY_PATTERN, name)}
        undeclared = external.difference(globs.select_paths(external, self.spec.needs))
        if self.config.settings.audit and undeclared:
            # A library that this build produced cannot be expected on the user's machine.
            trees = (self.backend.build_directory, self.backend.tree)
            built = [
                *self._packages.stage.result.value.files,
                *(p for t in trees for p in t.current_manifest),
            ]
            if omitted := undeclared.intersection(map(posixpath.basename, built)):
                needs = f"{required_by[min(omitted)]} needs {format_truncated_list(omitted)}"
                hint = "Package it, add its package to 'depends', or list it under 'needs'."
                raise BuildError(f"{needs}, which this package does not include", hint=hint)
        if self.config.settings.audit:
            self._audit_references(contents)
        sites = {
            match[0] for path in contents.files if (match := SITE_PACKAGES_PATTERN.match(path))
        }
        return PackageResult(contents.files, sorted(external), run_paths, sorted(sites))


class DebugPackageStep(PackageStep):
    """Packages the symbols stripped from package `name`, where gdb finds them under any prefix."""

    def __init__(self, packages: PackageSet, name: str) -> None:
        super().__init__(packages, name, "-debug")
        self.spec = model.Package(
            location=self.spec.location,
            summary=f"Debug symbols for {name}",
            depends=(name,),
            fixups=self.spec.fixups,
        )

    def _process_binaries(
        self, contents: PackageContents, auditor: Auditor, output_directory: Path
    ) -> PackageResult:
        binaries = list(_iterate_binaries(contents))
        contents.files.clear()
        for path, binary in binaries:
            if auditor.can_strip(binary):
                directory, name = posixpath.split(path)
                symbols = posixpath.join(directory, ".debug", f"{name}.debug")
                auditor.save_symbols(contents.origins[path], output_directory / symbols)
                contents.replace_file(symbols, output_directory / symbols)
        return PackageResult(contents.files)


def _iterate_binaries(contents: PackageContents) -> Iterator[tuple[str, elf.Elf]]:
    for path, state in sorted(contents.files.items()):
        if manifest.is_file(state) and (binary := elf.read_elf(contents.origins[path])):
            yield path, binary
