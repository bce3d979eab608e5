"""Mistakes that are reported before the compile, and the scripts that repeat a failed command."""

import re
import subprocess

import pytest

from test_packages import PYTHON_PROJECT_SOURCES

BACKEND_TABLE = '[build-system]\nrequires = ["absent-backend"]\nbuild-backend = "absent.api"\n'


def test_packaging_mistakes_are_reported_before_any_object_is_compiled(project):
    project.publish_release({"python/pyproject.toml": BACKEND_TABLE})
    for wheel, keys, expected in [
        ("from: python", "", "build backend 'absent.api' is not installed"),
        ("from: include", "", "does not appear to be a Python project"),
        (None, "licenses: LICENCE", "src/LICENCE: it does not exist"),
        (None, "test: 'if true; then demo'", "syntax error"),
        (None, "fixups: [{sed: s/a/b, files: share}]", "unterminated"),
    ]:
        project.update_recipe(wheel=wheel, packages=f"demo: {{files: '**', {keys}}}")
        output = project.run_expecting_failure()
        assert re.search(rf"(?s)configs/demo.yaml:\d+: .*{expected}", output), output
        assert project.get_object_mtimes() == {}


def test_only_the_ineffective_sed_expression_gets_a_notice(project):
    expressions = "['/demo/{', s/demo/one/, '}', s/absent/x/, s/one/two/, s/one/two/]"
    project.update_recipe(prepare=f"- {{sed: {expressions}, files: README}}")
    output = project.check_doit("source:demo").output
    assert re.findall(r"the sed expression '(.*)' changes nothing", output) == [
        "s/one/two/",
        "s/absent/x/",
    ]
    assert (project.src / "README").read_text() == "two\n"


FAILURE = "cat README; echo marker-$((6 * 7)); exit 3"
INSTALL = f"mkdir -p $DESTDIR/usr; cc -c src/a.c; {FAILURE}"
SETUP = "raise SystemExit(f'marker-{6 * 7}')"


@pytest.mark.parametrize(
    "sections",
    [
        {"prepare": "- run: mv README x; echo marker-$((6 * 7)); exit 3"},
        {"build": f"script: {{run: ':', install: '{INSTALL}'}}"},
        {"prepare": "- {append: '#error marker-42', files: src/a.c}"},
        {"prepare": f'- {{write: python/setup.py, text: "{SETUP}"}}', "wheel": "from: python"},
        {"packages": "demo: {files: '**', test: 'mkdir x; echo marker-$((6 * 7)); exit 3'}"},
    ],
    ids=["fixup", "install", "compile", "wheel", "test"],
)
def test_offered_script_repeats_the_failure_and_every_other_script_runs(project, sections):
    project.publish_release(PYTHON_PROJECT_SOURCES)
    project.update_recipe(**{"prepare": "- run: touch new"} | sections)
    (script,) = re.findall(r"work/\S+\.sh", project.run_expecting_failure())
    result = subprocess.run([project.root / script, "--rerun"], capture_output=True, text=True)
    assert result.returncode != 0
    assert "marker-42" in result.stdout + result.stderr
    for path in project.root.glob("work/demo/logs/*.sh"):
        subprocess.run([path, "true"], check=True)


def test_missing_build_requirement_is_named_before_the_compile_and_in_the_failure(project):
    files = {
        "pyproject.toml": BACKEND_TABLE.rpartition("build-backend")[0],
        "setup.py": "import absent",
    }
    project.publish_release({f"python/{name}": text for name, text in files.items()})
    project.update_recipe(wheel="from: python")
    output = project.start_doit("build:demo").communicate()[0]  # which quotes a traceback
    assert output.index("requirement absent-backend is not installed") < output.index("stage:demo")
    assert "No module named 'absent'" in output
