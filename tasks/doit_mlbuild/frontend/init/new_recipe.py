"""Generate a recipe for a user's project by fetching its source and detecting its backend."""

import json
import os
import re
from pathlib import Path

from doit_mlbuild.frontend.init import debian, shipped
from doit_mlbuild.frontend.project import Project
from doit_mlbuild.frontend.session import Session
from doit_mlbuild.recipe import docgen, scalars
from doit_mlbuild.source.archive_format import ARCHIVE_SUFFIX_PATTERN
from doit_mlbuild.source.remotes import get_file_name
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.secrets import has_secret, register_secrets

_SCHEMA_FILE = "recipe.schema.json"
_RECIPE_TEMPLATE = """\
# yaml-language-server: $schema={schema}
name: {name}
version: {version}

sources:
  - {source}

# 'doit save:{name} name=NAME' adds local modifications of work/{name}/src here, as patches.
prepare:

build:
  {build}

{wheel}packages:
  {name}:
    files: "**"
{licenses}"""
_BAZEL_SECTION = "bazel: {{targets: //...}}  # Bazel installs nothing, so add 'copy' to the package"
# By the marker file that identifies the backend, in order of precedence.
_BUILD_SECTIONS = {
    "CMakeLists.txt": "cmake:\n    source: {directory}\n    defines:",
    "WORKSPACE": _BAZEL_SECTION,
    "MODULE.bazel": _BAZEL_SECTION,
    "configure": 'make:\n    configure: ./configure --prefix="$PREFIX"',
    "Makefile": "make:\n    in: {directory}",
}
_WHEEL_SECTION = """\
# Uncomment to build the wheel. Copy the library in, or its build backend may recompile everything.
# wheel:
#   copy:
#     PACKAGE/libNAME.so: ${{ build_dir }}/libNAME.so

"""
_FALLBACK_SECTION = "script:\n    run: exit 1  # the build commands\n    install: exit 1"


def is_source_spec(argument: str) -> bool:
    """Return True if `argument` is a URL, path or name==version rather than a recipe name."""
    return bool(re.search(rf"[/:]|==|^\.\.?$|{ARCHIVE_SUFFIX_PATTERN}", argument)) or (
        os.path.isdir(argument) and argument not in shipped.list_recipes()
    )


def create_recipe(source_spec: str, project_root: Path, requested_name: str | None) -> str:
    """Write a recipe for `source_spec` under `project_root`, and return the recipe's name."""
    source, name, version = _parse_source_spec(source_spec, project_root)
    name = requested_name or re.sub(r"[^a-z0-9._+]+", "-", name.lower()).strip("-.") or "project"
    recipe_path = project_root / "configs" / f"{name}.yaml"
    if not re.fullmatch(scalars.NAME_PATTERN, name):
        raise BuildError(
            f"'{name}' is not a valid recipe name", hint="Use letters, digits and . _ + -"
        )
    if recipe_path.exists():
        raise BuildError(f"configs/{name}.yaml exists", hint="Choose another name with --name.")

    def write_recipe(build: str, licenses: str = "", submodules: str = "", wheel: str = "") -> None:
        text = _RECIPE_TEMPLATE.format(
            schema=_SCHEMA_FILE,
            name=name,
            version=version,
            source=source + submodules,
            build=build,
            wheel=wheel,
            licenses=licenses,
        )
        files.write_bytes(recipe_path, os.fsencode(text))

    try:
        write_recipe(_FALLBACK_SECTION)
        tree = _fetch_source(project_root, name)
    except BaseException:
        recipe_path.unlink()
        raise
    licenses = [path for path in tree if re.fullmatch(r"(LICEN[CS]E|COPYING)(\.\w+)?", path)]
    write_recipe(
        _detect_build_section(tree),
        f"    licenses: [{', '.join(sorted(licenses))}]\n" if licenses else "",
        "\n    submodules: true" if source.startswith("git") and ".gitmodules" in tree else "",
        _WHEEL_SECTION if tree.keys() & {"pyproject.toml", "setup.py"} else "",
    )
    shipped.write_missing_files(
        {f"configs/{_SCHEMA_FILE}": docgen.render_schema().encode()}, project_root
    )
    return name


def _parse_source_spec(spec: str, project_root: Path) -> tuple[str, str, str]:
    """Return the YAML source item for `spec`, and the name and version inferred from it."""
    if spec.startswith("debian:") or (debian.parse_file_name(spec) and not os.path.exists(spec)):
        settings = Project(project_root, {}, ()).parse_shared_settings()
        archive = debian.find_archive(spec.removeprefix("debian:"), settings)
        file_name = archive.file_name.replace(f"_{archive.version}", "_${{ version }}", 1)
        component = f"\n    component: {archive.component}" * (archive.component != "main")
        return f"debian: {file_name}{component}", archive.package, archive.version
    if "==" in spec and ":" not in spec:
        name, _, version = spec.partition("==")
        return f"pypi: {_quote_yaml(name + '==')}${{{{ version }}}}", name, _quote_yaml(version)
    is_local = os.path.exists(spec) or ":" not in spec
    register_secrets({"url": spec})
    if re.match(r"https?://[^/]*@", spec) or (spec.startswith("http") and has_secret(spec)):
        raise BuildError(
            "the URL contains a user name, password or token, which the recipe would expose",
            hint="Store the credentials in ~/.netrc, or in a git credential helper.",
        )
    file_name = (
        os.path.basename(os.path.abspath(spec)) if is_local else get_file_name(spec.rstrip("/"))
    )
    kind = "path" if is_local else "url" if re.search(ARCHIVE_SUFFIX_PATTERN, file_name) else "git"
    if upstream := debian.parse_file_name(file_name):
        return f"{kind}: {_quote_yaml(spec)}", upstream.package, upstream.version
    stem = re.sub(rf"{ARCHIVE_SUFFIX_PATTERN}|\.git$", "", file_name.rpartition(":")[2])
    stem = re.sub(r"(?<=[-_])\d+(_\d+)+$", lambda match: match[0].replace("_", "."), stem)
    stem = re.sub(r"[-_.](src|source|sources)$", "", stem)
    match = re.fullmatch(r"(?:(.*?)[-_])?v?(\d+(?:\.\w+)*(?:[-~](?:rc|alpha|beta)[\d.]*)?)", stem)
    name, version = (match[1], match[2]) if match else (stem, "0")
    # The file name may be only a version, as in <project>/archive/refs/tags/v1.2.tar.gz.
    project, *rest = re.split(r"/(?:-/)?(?:archive|releases)/", spec)
    name = name or (project.rpartition("/")[2] if rest else "")
    return f"{kind}: {_quote_yaml(spec)}", name, version


def _quote_yaml(text: str) -> str:
    if re.fullmatch(r"[\w./][\w./:=+@~-]*(?<!:)", text):
        return text
    return json.dumps(text.replace("${{", "${{ '${{' }}"), ensure_ascii=False)


def _fetch_source(project_root: Path, name: str) -> manifest.Manifest:
    project = Project(project_root, {}, ())
    for plan in (plan for plan in project.plans if plan.config.name == name):
        Session(()).lock_workspaces([plan])
        plan.source.stack.fetches[0].run_step()
        return plan.source.stack.fetches[0].result.value.files
    raise BuildError("\n".join(map(str, project.errors)))


def _detect_build_section(tree: manifest.Manifest) -> str:
    """Return the `build` section for the shallowest marker file in `tree`, to a depth of 2."""
    candidates = [
        (path.count("/"), list(_BUILD_SECTIONS).index(marker), os.path.dirname(path) or ".", marker)
        for path in manifest.exclude_directories(tree)
        if (marker := os.path.basename(path)) in _BUILD_SECTIONS and path.count("/") <= 2
        if "/" not in path or "{directory}" in _BUILD_SECTIONS[marker]
    ]
    if not candidates:
        return _FALLBACK_SECTION
    _, _, directory, marker = min(candidates)
    return _BUILD_SECTIONS[marker].format(directory=_quote_yaml(directory))
