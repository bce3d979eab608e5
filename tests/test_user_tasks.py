"""A user's own doit tasks together with the plugin's, and doit's built-in commands."""

import re
import shutil
import signal

import pytest

from harness import DODO_SOURCE, wait_until
from test_engine import CACHE_HIT_NOTE, ScriptProject

# `log_output` appends the packaged file to consumed.txt.
CONSUMER_PRELUDE = """
    import glob, platform, tarfile, zstandard
    from doit import create_after
    from doit.tools import result_dep
    ARCHIVE = f"dist/demo-1.10-1-{platform.machine()}.tar.zst"
    def log_output():
        with zstandard.open(ARCHIVE) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            (content,) = (tar.extractfile(member).read() for member in tar if member.isfile())
        with open("consumed.txt", "ab") as file:
            file.write(content)
"""


def define_task(name, decorator="", **attributes):
    """Return the source of a task creator. Each value in `attributes` is a Python expression."""
    arguments = ", ".join(f"{key}={value}" for key, value in attributes.items())
    return f"{decorator}\ndef task_{name}():\n    return dict({arguments})\n"


def define_consumer(decorator="", **attributes):
    return define_task("consume", decorator, actions="[log_output]", **attributes)


def read_consumed_values(project):
    return (project.root / "consumed.txt").read_text().split()


@pytest.fixture
def project(tmp_path):
    return ScriptProject(tmp_path)


# By mechanism: the source in dodo.py, and whether a no-op run skips the `consume` task.
CONSUMERS = {
    "task_dep": (define_consumer(task_dep=["build:demo"]), False),
    "file_dep": (define_consumer(file_dep="[ARCHIVE]"), True),
    "setup": (define_consumer(setup=["build:demo"]), False),
    "calc_dep": (
        define_task("scan", actions="[lambda: {'file_dep': [ARCHIVE]}]")
        + define_consumer(calc_dep=["scan"]),
        True,
    ),
    "result_dep": (define_consumer(uptodate="[result_dep('package:demo')]"), True),
    "getargs": (
        define_task("locate", actions="[lambda: {'path': ARCHIVE}]", task_dep=["build:demo"])
        + define_task(
            "consume",
            actions="[lambda path, values: path == ARCHIVE and log_output()]",
            getargs={"path": ("locate", "path"), "values": ("package:demo", None)},
            uptodate=[False],
        ),
        False,
    ),
    "create_after": (
        define_consumer("@create_after('build:demo')", file_dep="glob.glob('dist/*.zst')"),
        True,
    ),
    "delayed task_dep": (
        define_task("first", actions=["true"])
        + define_consumer("@create_after('first')", task_dep=["build:demo"]),
        False,
    ),
}


@pytest.mark.parametrize("mechanism", CONSUMERS)
def test_user_task_depends_on_build(project, mechanism):
    source, is_incremental = CONSUMERS[mechanism]
    project.write_dodo(CONSUMER_PRELUDE, source)
    project.check_doit("consume")
    assert [name for name in project.check_doit("consume").executed_tasks if ":" in name] == []
    project.write_input("two")
    project.check_doit("consume")
    assert read_consumed_values(project) == ["one"] * (1 if is_incremental else 2) + ["two"]


def test_result_dep_on_build_task_detects_changed_package(project):
    project.write_dodo(CONSUMER_PRELUDE, define_consumer(uptodate="[result_dep('build:demo')]"))
    project.check_doit("consume")
    project.write_input("two")
    project.check_doit("consume")
    assert read_consumed_values(project) == ["one", "two"]


def test_default_tasks_select_build_and_user_task(project):
    configuration = "DOIT_CONFIG['default_tasks'] = ['build:demo', 'consume']\n"
    project.write_dodo(CONSUMER_PRELUDE, configuration, define_consumer(file_dep="[ARCHIVE]"))
    assert {"test:demo", "consume"} <= set(project.check_doit().executed_tasks)
    assert project.check_doit().executed_tasks == []
    assert "build:demo" in project.check_doit("list").output


@pytest.mark.parametrize("command", ["list", "tabcompletion --hardcode-tasks"])
def test_tasks_are_listed_when_user_task_depends_on_step(project, command):
    project.write_dodo(define_task("upload", actions=["true"], task_dep=["package:demo"]))
    assert "upload" in project.check_doit(*command.split()).output


# By kind of input: its path, a command that generates it from value.txt, and the recipe's keys.
GENERATED_INPUTS = {
    "patch": (
        "patches/demo/edit.patch",
        "diff -u --label a/input.txt --label b/input.txt source/input.txt value.txt || true",
        {"prepare": "- patch: edit.patch"},
    ),
    "test file": (
        "configs/demo/tested.txt",
        "cat value.txt",
        {"packages": 'demo: {files: "**", test: {files: tested.txt, run: cat tested.txt}}'},
    ),
    "source file": ("source/input.txt", "cat value.txt", {}),
    "source directory": ("generated/input.txt", "cat value.txt", {"sources": "- path: generated"}),
    "project root": ("input.txt", "cat value.txt", {"sources": "- path: ."}),
}


@pytest.mark.parametrize("kind", GENERATED_INPUTS)
def test_build_depends_on_user_task_that_generates_its_input(project, kind):
    path, command, sections = GENERATED_INPUTS[kind]
    project.update_recipe(**sections)
    actions = [f"mkdir -p $(dirname {path}) && ({command}) > {path}"]
    project.write_dodo(
        define_task("generate", actions=actions, file_dep=["value.txt"], targets=[path])
    )
    for value in ("first", "second"):
        project.write_file("value.txt", f"{value}\n")
        assert "generate" in project.run_build().executed_tasks
        if kind == "test file":
            assert value in (project.root / "work/demo/logs/test-demo.log").read_text()
        else:
            assert project.read_output() == value
    assert project.run_build().executed_tasks == []


@pytest.mark.parametrize("mechanism", ["task_dep", "file_dep", "setup", "calc_dep"])
def test_consumer_with_target_in_project_root_source_is_not_a_cycle(project, mechanism):
    project.write_file("input.txt", "one\n")
    project.update_recipe(sources="- path: .")
    source = CONSUMERS[mechanism][0].replace(
        "[log_output]", "[log_output], targets=['consumed.txt']"
    )
    project.write_dodo(CONSUMER_PRELUDE, source)
    project.check_doit("consume")
    assert read_consumed_values(project) == ["one"]


def test_build_does_not_run_user_task_whose_target_is_excluded_from_source(project):
    project.write_file("input.txt", "one\n")
    project.update_recipe(sources="- {path: ., exclude: [site]}")
    project.write_dodo(
        define_task("manual", actions=["true"], targets=["dist/manual.pdf"]),
        define_task("site", actions=["true"], targets=["site/index.html"]),
    )
    assert {"manual", "site"} & set(project.run_build().executed_tasks) == set()


def test_configured_dep_file_is_excluded_from_project_root_source(project):
    project.write_file("input.txt", "one\n")
    project.update_recipe(sources="- path: .")
    project.write_dodo("DOIT_CONFIG['dep_file'] = 'state.db'\n")
    project.run_build()
    assert project.run_build().executed_tasks == []


def test_generator_depends_on_build_of_another_recipe(project):
    project.write_file(
        "configs/other.yaml",
        "{name: other, version: 1, sources: [{path: generated}], build: {script: 'true'},"
        " packages: {other: {copy: {share/consumed.txt: consumed.txt}}}}",
    )
    generator = define_task(
        "generate",
        actions="[log_output, 'mkdir -p generated && mv consumed.txt generated']",
        file_dep="[ARCHIVE]",
        targets=["generated/consumed.txt"],
    )
    project.write_dodo(CONSUMER_PRELUDE, generator)
    for value in ("one", "two"):
        project.write_input(value)
        project.check_doit("build:other")
        assert project.read_members("other")["share/consumed.txt"].decode() == f"{value}\n"
    assert project.check_doit("build:other").executed_tasks == []
    project.remove_outputs()
    assert project.check_doit("build:other").output.count(CACHE_HIT_NOTE) == 2


def test_user_variables_are_accepted(built):
    built.write_file("variables.py", "import doit\nimported = doit.get_var('imported')\n")
    task = define_task(
        "show",
        actions="[lambda: print(early, imported, loaded, computed, get_var('late'))]",
        task_dep=["build:demo"],
        verbosity=2,
    )
    built.write_file(
        "dodo.py",
        "from doit import get_var\nfrom variables import imported\nearly = get_var('early')\n"
        f"{DODO_SOURCE}loaded, computed = get_var('loaded'), get_var('com' + 'puted')\n{task}",
    )
    variables = ["early=1", "imported=2", "loaded=3", "computed=4", "late=5"]
    assert "1 2 3 4 5\n" in built.check_doit("show", *variables).output
    assert built.run_build(*variables).executed_tasks == []


def test_mistyped_setting_is_reported(project):
    assert "Did you mean 'jobs'?" in project.run_expecting_failure("build:demo", "jbos=2")
    task = define_task("upload", actions="[f'echo {get_var(\"host\")}']", task_dep=["build:demo"])
    project.write_dodo("from doit import get_var\n", task)
    for name in ("build:demo", "upload"):
        assert "Did you mean 'jobs'?" in project.run_expecting_failure(name, "host=a", "jbos=2")
    assert not (project.root / "dist").exists()


def test_user_task_replaces_group_of_same_name(project):
    names = ["test", "build", "report"]
    project.write_dodo(
        *(
            define_task(name, actions=["true"], task_dep=["build:demo"], doc=repr(f"Own {name}"))
            for name in names
        )
    )
    assert "test:demo" in project.check_doit("test").executed_tasks
    for name in names:
        assert project.check_doit(name).executed_tasks == [name]
    assert project.run_build().executed_tasks == []
    listing = project.check_doit("list").output
    assert all(text in listing for text in ["build:demo", *(f"Own {name}" for name in names)])


def test_user_subtasks_share_prefix_with_steps(project):
    project.write_dodo("""
        def task_test():
            yield {"name": "unit", "actions": ["true"]}
        def task_install():
            yield {"name": "hooks", "actions": ["true"], "task_dep": ["build:demo"]}
    """)
    assert project.check_doit("test").executed_tasks == ["test:unit"]
    assert {"test:demo", "install:hooks"} <= set(project.check_doit("install").executed_tasks)


@pytest.mark.parametrize("backend", ["sqlite3", "json", "dbm"])
def test_user_task_success_survives_later_kill(project, backend):
    project.write_dodo(
        f"import os, signal\nDOIT_CONFIG['backend'] = {backend!r}\n",
        define_task("first", actions=["true"], file_dep=["source/input.txt"]),
        define_task(
            "kill", actions="[lambda: os.kill(os.getpid(), signal.SIGKILL)]", task_dep=["first"]
        ),
    )
    assert project.run_doit("kill").exit_code == -signal.SIGKILL
    assert project.check_doit("first").executed_tasks == []


def test_failed_user_task_does_not_block_concurrent_run(project):
    project.write_dodo(
        define_task("fail", actions=["false"], file_dep=["dodo.py"]),
        define_task("wait", actions=["touch started; until [ -e resume ]; do sleep 0.01; done"]),
        define_task("other", actions=["true"], file_dep=["dodo.py"], task_dep=["build:demo"]),
    )
    process = project.start_doit("--continue", "fail", "wait")
    try:
        wait_until((project.root / "started").exists, timeout=60)
        assert "other" in project.check_doit("other").executed_tasks
    finally:
        project.write_file("resume", "")
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, "Traceback" in output) == (1, False), output
    assert project.check_doit("other").executed_tasks == []


@pytest.mark.parametrize(
    "configuration",
    [
        "DOIT_CONFIG.update(backend='json', check_file_uptodate='timestamp')",
        "DOIT_CONFIG.update(backend='dbm', dep_file='state.db', num_process=2)",
        "from doit.dependency import MD5Checker\nclass Checker(MD5Checker): pass\n"
        "DOIT_CONFIG = {'check_file_uptodate': Checker}",
    ],
    ids=["json and timestamp", "dbm and dep_file", "custom checker"],
)
def test_other_backends_and_checkers_track_changes(project, configuration):
    project.write_dodo(CONSUMER_PRELUDE, configuration, define_consumer(file_dep="[ARCHIVE]"))
    project.check_doit("consume")
    assert project.check_doit("consume").executed_tasks == []
    project.write_input("two")
    project.check_doit("consume")
    assert read_consumed_values(project) == ["one", "two"]


STRAY_TEXT_PATTERN = re.compile(
    r"args=\[|kwargs=|<function|<bound method| at 0x|functools\.partial"
)
READ_ONLY_COMMANDS = [
    *("list", "list --all", "list --quiet", "list --status", "list --private", "list --deps"),
    *("list --sort=definition", "list --template={name}", "list --all --status --private --deps"),
    *("info build:demo", "info package:demo", "info --no-status compile:demo", "info consume"),
    *("help", "help task", "help run", "help build:demo", "help compile:demo", "dumpdb"),
    *("tabcompletion", "tabcompletion --hardcode-tasks", "clean --dry-run --clean-all"),
    *("tabcompletion --shell=zsh", "tabcompletion --shell=zsh --hardcode-tasks"),
]
MODIFYING_COMMANDS = [
    *("forget", "forget --all", "forget --follow-sub build:demo", "clean"),
    "clean --clean-dep --forget build:demo",
    *("run --single build:demo", "run --always-execute build:demo", "run --continue -n 2 consume"),
    *(f"run --reporter={name} consume" for name in ("console", "executed-only", "json")),
    *(f"run --reporter={name} consume" for name in ("zero", "error-only")),
]


@pytest.fixture(params=["unbuilt", "built", "edited", "cache hit"])
def expected_output(request, project):
    """Put `project` in each state, and return what its next build must package."""
    project.write_dodo(CONSUMER_PRELUDE, define_consumer(file_dep="[ARCHIVE]"))
    if request.param != "unbuilt":
        project.run_build()
    if request.param == "cache hit":
        project.remove_outputs()
        assert CACHE_HIT_NOTE in project.run_build().output
    if request.param == "edited":
        project.write_input("two")
    return "two" if request.param == "edited" else "one"


def check_command(project, command):
    result = project.run_doit(*command.split())
    # `doit info` exits with 1 if the task is out of date.
    assert result.exit_code in ((0, 1) if command.startswith("info") else (0,)), result.output
    assert not STRAY_TEXT_PATTERN.search(result.output), result.output
    return result


def test_read_only_commands_print_clean_output(project, expected_output):
    snapshot = project.take_snapshot()
    for command in READ_ONLY_COMMANDS:
        assert check_command(project, command).output, command
    current = project.take_snapshot()
    assert [p for p in snapshot if ".doit.db" not in p and snapshot[p] != current.get(p)] == []


def test_modifying_commands_leave_build_correct(project, expected_output, tmp_path_factory):
    directory, backup = project.root.parent, tmp_path_factory.mktemp("backup") / "state"
    shutil.copytree(directory, backup, symlinks=True)
    for command in MODIFYING_COMMANDS:
        check_command(project, command)
        is_complete_build = command.startswith("run") and "--single" not in command
        if expected_output == "two" and not is_complete_build:
            project.run_build()
        if expected_output == "two" or is_complete_build:
            assert project.read_output() == expected_output, command
        shutil.rmtree(directory)
        shutil.copytree(backup, directory, symlinks=True)


def test_reset_dep_leaves_build_correct(project, expected_output):
    check_command(project, "reset-dep")
    project.run_build()
    assert project.read_output() == expected_output


def test_info_agrees_with_run(project, expected_output):
    is_stale = check_command(project, "info package:demo").exit_code == 1
    assert is_stale == ("package:demo" in project.run_build().executed_tasks)


def test_ignore_skips_step_until_forgotten(project, expected_output):
    check_command(project, "ignore compile:demo")
    assert "compile:demo" not in check_command(project, "build:demo").executed_tasks
    check_command(project, "forget compile:demo")
    project.run_build()
    assert project.read_output() == expected_output


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_strace_builds_like_run(project, expected_output):
    check_command(project, "strace build:demo")
    assert project.read_output() == expected_output
    assert project.run_build().executed_tasks == []


@pytest.mark.parametrize("last_step", ["source:demo", "package:demo"])
def test_reset_dep_does_not_hide_stale_step(project, last_step):
    project.run_build("package_cache=false")
    project.write_input("two")
    project.check_doit(last_step, "package_cache=false")
    check_command(project, "reset-dep")
    assert re.search(r"^R test:demo", check_command(project, "list --all --status").output, re.M)
    assert "test:demo" in project.run_build("package_cache=false").executed_tasks
    assert project.read_output() == "two"
