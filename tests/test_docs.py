"""The documentation's commands, recipes, settings and links, checked against the code."""

import ast
import graphlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import doit
import jsonschema
import pytest
import yaml

from doit_mlbuild.frontend.plugin import commands
from doit_mlbuild.recipe import docgen, settings
from harness import REPOSITORY_ROOT, UPSTREAM_FILES, Project, create_tar, create_unified_diff
from repositories import Repository
from test_systems import MAKEFILE

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
# Shell blocks that install the plugin, run this test suite, or take about an hour are not run.
EXCLUDED_COMMAND_PATTERN = re.compile(
    r"\.venv/bin/|benchmarks/|build:(python-)?(onnx|tensorflow|tflite|mxnet)"
)
# From top to bottom: a package imports only from itself and from those after it.
PACKAGE_LAYERS = (
    *("frontend", "packaging", "backends", "toolchain", "source"),
    *("engine", "execution", "recipe", "support"),
)
SCHEMA_VALIDATOR = jsonschema.Draft7Validator(json.loads(docgen.render_schema()))


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def make_code_block_params(language):
    code_blocks = [(page, text) for page in PAGES for text in extract_code_blocks(page, language)]
    return [
        pytest.param(text, id=f"{page.stem}-{index}")
        for index, (page, text) in enumerate(code_blocks)
    ]


def extract_shell_script(page):
    return "".join(
        text
        for text in extract_code_blocks(page, "sh")
        if not EXCLUDED_COMMAND_PATTERN.search(text)
    )


@pytest.mark.parametrize(
    "page", list(filter(extract_shell_script, PAGES)), ids=lambda page: page.stem
)
def test_shell_examples_succeed_in_page_order(page, tmp_path):
    project = Project(tmp_path / "project", tmp_path / "cache")
    script = extract_shell_script(page)
    if "doit-mlbuild init" not in script:
        project.run_cli("init", "example")
    if "~/venvs/work" in script:
        venv_command = [sys.executable, "-m", "venv", "--without-pip", tmp_path / "venvs/work"]
        subprocess.run(venv_command, check=True)
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = project.env | {"PATH": search_path, "HOME": str(tmp_path)}
    result = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=project.root,
        env=env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(project.root.glob("dist/*.tar.zst"))
    if page.stem == "tutorial":
        assert "(from the package cache)" in result.stdout
        assert "Hello" in result.stdout.splitlines()


@pytest.fixture
def mirror_directory(project, tmp_path):
    """Return the local directory that replaces https://example.org in the recipe examples."""
    directory = tmp_path / "origins"
    files = UPSTREAM_FILES | {
        "Makefile": MAKEFILE,
        "python/setup.py": "import setuptools; setuptools.setup(name='demo', packages=['demo'])",
        "python/demo/__init__.py": "",
        "configure": {"text": "", "mode": 0o755},
        "cmake/deps.txt": f"eigen;https://example.org/gone.zip;{'0' * 40}\n",
    }
    project.publish_release(files)
    project.write_file(directory / "demo-1.10.tar.gz", create_tar(files))
    project.write_file(directory / "eigen.tar.gz", create_tar({"Eigen": ""}))
    project.write_file(
        "patches/demo/system-dnnl.diff", create_unified_diff("README", "demo\n", "patched\n")
    )
    project.write_file("../kernels/kernel.c", "")
    project_config = (
        'toolchain = "system"\noffline = true\n'
        f'rewrite."https://example.org" = "{directory.as_uri()}"'
    )
    project.write_file("pyproject.toml", f"[tool.mlbuild]\n{project_config}\n")
    return directory


def create_repository_with_submodules(directory):
    kernels = Repository(directory / "kernels.git")
    blas = Repository(directory / "fork/blas.git", submodules={"kernels": (kernels, "../gone.git")})
    submodules = {f"third_party/{name}": (blas, "../gone.git") for name in ("blas", "docs-theme")}
    return Repository(
        directory / "demo.git", UPSTREAM_FILES | {"src/broadcast.cc": ""}, submodules, "v2.1"
    )


@pytest.mark.parametrize("text", make_code_block_params("yaml"))
def test_recipe_example_matches_schema_and_builds(project, mirror_directory, text):
    assert list(SCHEMA_VALIDATOR.iter_errors(yaml.safe_load(text))) == []
    if "demo.git" in text:
        text = text.replace("78e31d6", create_repository_with_submodules(mirror_directory).head[:7])
    recipe = yaml.safe_load(text)
    project.update_recipe(**dict.fromkeys(recipe.keys() & project.sections.keys()))
    project.recipe_path.write_text(project.recipe_path.read_text() + text)
    if ("conda" in recipe.get("toolchain", {}) and "name" not in recipe) or "bazel:" in text:
        # The example's toolchain is unavailable offline, so stop after the source step.
        assert "source" in project.check_doit("source").step_kinds
    else:
        project.check_doit("build", *["cuda=false"] * ("options" in recipe))
        assert project.run_packaged_program().startswith("1 ")


@pytest.mark.parametrize("text", make_code_block_params("toml"))
def test_settings_example_is_accepted(project, text):
    project.run_cli("init", "onnxruntime")
    project.write_file("pyproject.toml", text)
    # An invalid option value only removes its recipe from the list; doit still exits with 0.
    assert {"build:demo", "build:onnxruntime"} <= set(project.check_doit("list").output.split())


def read_documented_settings():
    """Return the names in the first column of the settings table, without any `.<key>` suffix."""
    text = (REPOSITORY_ROOT / "docs/settings.md").read_text()
    (table,) = re.findall(r"^\| Setting \|.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    first_column = " ".join(row.split("|")[1] for row in table.splitlines())
    return {name.partition(".")[0] for name in re.findall(r"`([^`]+)`", first_column)}


def test_documented_tasks_exist_and_settings_table_matches_settings():
    text = " ".join(page.read_text() for page in PAGES)
    documented_tasks = set(re.findall(r"`doit (?:-\S+ )*([a-z-]+)", text))
    assert documented_tasks - set(commands.TASK_PREFIXES) <= {
        "list",
        "info",
        "clean",
        "forget",
        "dumpdb",
    }
    assert read_documented_settings() == set(settings.NAMES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.M)
        anchors = [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
        assert anchor in ("", *anchors), f"{path}#{anchor}"


def test_reference_page_matches_generated_reference():
    assert (REPOSITORY_ROOT / "docs/reference.md").read_text() == docgen.render_reference()


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY_ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem
)
def test_schema_accepts_shipped_recipe_and_rejects_misspelled_key(path):
    recipe = yaml.safe_load(path.read_text())
    assert [error.json_path for error in SCHEMA_VALIDATOR.iter_errors(recipe)] == []
    assert not SCHEMA_VALIDATOR.is_valid(recipe | {"if true": {"build": {"cmake": {"define": {}}}}})


@pytest.fixture(scope="module")
def syntax_trees():
    """Map the dotted name of each module of the plugin to its AST."""
    root = REPOSITORY_ROOT / "tasks"
    return {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_text()
        )
        for path in root.glob("doit_mlbuild/**/*.py")
    }


def find_imported_modules(tree, known_modules):
    """Yield each module that `tree` imports, also in functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"relative imports are not resolved: {ast.unparse(node)}"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in known_modules else node.module


@pytest.fixture(scope="module")
def import_graph(syntax_trees):
    return {
        module: set(find_imported_modules(tree, syntax_trees))
        for module, tree in syntax_trees.items()
    }


def get_layer_index(module):
    """Return the index of `module`'s package in PACKAGE_LAYERS, or -1 for the root package."""
    return PACKAGE_LAYERS.index(module.split(".")[1]) if "." in module else -1


def test_imports_run_one_way(import_graph):
    assert set(map(get_layer_index, import_graph)) == set(range(-1, len(PACKAGE_LAYERS)))
    upward_imports = [
        (module, imported)
        for module, imported_modules in import_graph.items()
        for imported in imported_modules & import_graph.keys()
        if get_layer_index(imported) < get_layer_index(module)
    ]
    assert upward_imports == []


def test_modules_have_no_import_cycle(import_graph):
    graphlib.TopologicalSorter(import_graph).prepare()  # raises CycleError, which lists the cycle


def test_only_plugin_package_imports_doit(import_graph):
    importing_packages = {
        ".".join(module.split(".")[:3])
        for module, imported_modules in import_graph.items()
        if any(imported.partition(".")[0] == "doit" for imported in imported_modules)
    }
    assert importing_packages == {"doit_mlbuild.frontend.plugin"}


def find_private_names(tree):
    """Return the names with a leading underscore that `tree` defines, imports or accesses.

    Strings count too, since `getattr` accepts them. Special names such as `__init__` do not.
    """
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.Name(id=name) | ast.Constant(value=str(name)):
                names.add(name)
            case ast.alias(name=name) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_only_doit_internals_uses_private_api(syntax_trees):
    """Attributes are matched by name, since the AST does not give the type of their object."""
    doit_names = set()
    for path in Path(doit.__file__).parent.glob("*.py"):
        doit_names |= find_private_names(ast.parse(path.read_text()))
    private_api_uses = {}
    for module, tree in syntax_trees.items():
        # Only frontend.plugin has access to doit's objects; elsewhere an equal name is unrelated.
        restricted_names = {"_getframe", *(doit_names if ".frontend.plugin" in module else ())}
        if names := find_private_names(tree) & restricted_names:
            private_api_uses[module] = names
    assert list(private_api_uses) == ["doit_mlbuild.frontend.plugin.doit_internals"], (
        private_api_uses
    )
