"""Local modifications are never lost, builds write only where allowed, and secrets do not leak."""

import ctypes
import fcntl
import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from doit_mlbuild.execution import sandbox
from harness import Project, compute_sha256, create_tar, wait_until

PADDING = "".join(f"# comment {number}\n" for number in range(8))
UPSTREAM_FILES = {"model.cfg": f"layers=2\n{PADDING}batch=8\n", "labels.txt": "cat\n"}
EDITED_MODEL = UPSTREAM_FILES["model.cfg"].replace("layers=2", "layers=6")
INSTALL_SCRIPT = 'install -D -m644 -t "$DESTDIR$PREFIX/share" *.cfg *.txt'
CMAKE_HEADER = """\
cmake_minimum_required(VERSION 3.20)
project(demo NONE)
install(FILES model.cfg labels.txt DESTINATION share)
"""
PR_CAPBSET_DROP = 24
PERMISSION_OVERRIDE_CAPABILITIES = (1, 2, 3)  # CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER

requires_landlock = pytest.mark.skipif(
    not sandbox.get_restricted_access(), reason="the kernel does not support Landlock"
)


def create_project(tmp_path, relative_root="project"):
    """Return a script project whose caller has a HOME and a TMPDIR under `tmp_path`."""
    project = Project(tmp_path / relative_root, tmp_path / "cache")
    for name in ("HOME", "TMPDIR"):
        (tmp_path / name.lower()).mkdir()
        project.env[name] = str(tmp_path / name.lower())
    write_upstream_files(project, UPSTREAM_FILES)
    set_recipe_keys(project, sources=[{"path": "upstream"}], build=create_script_build())
    return project


@pytest.fixture
def project(tmp_path):
    return create_project(tmp_path)


def write_upstream_files(project, contents):
    for name, text in contents.items():
        project.write_file(f"upstream/{name}", text)


def set_recipe_keys(project, **values):
    project.update_recipe(**{key: json.dumps(value) for key, value in values.items()})


def create_script_build(run="true", **script_keys):
    return {"script": {"run": run, "install": INSTALL_SCRIPT, **script_keys}}


def set_package_test(project, test):
    set_recipe_keys(project, packages={"demo": {"files": "**", "test": test}})


def use_cmake(project, commands, **cmake_keys):
    write_upstream_files(project, {"CMakeLists.txt": CMAKE_HEADER + commands})
    set_recipe_keys(project, build={"cmake": cmake_keys})


def read_packaged_text(project, name):
    return project.read_members()[f"share/{name}"].decode()


def create_blocking_script(project):
    """Return a script that creates work/demo/blocked, then polls for work/demo/resume."""
    directory = project.src.parent
    return f"touch {directory}/blocked; until test -e {directory}/resume; do sleep 0.05; done"


@contextmanager
def run_in_background(project, *args):
    """Yield a doit process, and kill it on exit from the context if it is still running."""
    with project.start_doit(*args) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def block_build(project, *args, kill=False):
    """Run the body while a build is in the blocking script, then resume the build or `kill` it."""
    directory = project.src.parent
    with run_in_background(project, "build:demo", *args) as process:
        wait_until(lambda: (directory / "blocked").exists() or process.poll() is not None)
        assert process.poll() is None, process.stdout.read()
        yield
        if kill:
            process.kill()
        else:
            (directory / "resume").touch()
        output = process.communicate(timeout=120)[0]
        assert process.returncode == (-signal.SIGKILL if kill else 0), output
    if kill:
        with lock_variant(project):  # the watchdog holds the lock until all children have exited
            (directory / "resume").touch()


@contextmanager
def lock_variant(project):
    with (project.root / "work/.locks/demo").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


def drop_permission_overrides():
    """Make file modes apply to the programs that this process executes, even if it is root."""
    for capability in PERMISSION_OVERRIDE_CAPABILITIES if os.geteuid() == 0 else ():
        assert ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, ctypes.c_ulong(capability)) == 0


def check_unprivileged_doit(project, *args):
    result = project.run_doit(*args, preexec_fn=drop_permission_overrides)
    assert result.exit_code == 0, result.output


# Local modifications


@pytest.mark.parametrize(
    ("blocking_command", "args"),
    [
        ("execute_process(COMMAND sh ${CMAKE_SOURCE_DIR}/block.sh)", []),
        ("add_custom_target(block ALL sh ${CMAKE_SOURCE_DIR}/block.sh)", ["trace=false"]),
    ],
    ids=["configure", "untraced-compile"],
)
def test_modifications_saved_during_a_step_are_built_and_survive_clean(
    project, blocking_command, args
):
    write_upstream_files(project, {"block.sh": create_blocking_script(project)})
    # Configure writes a file with the same base name as the modified one, also in the source tree.
    use_cmake(
        project,
        f'file(WRITE ${{CMAKE_SOURCE_DIR}}/generated/model.cfg "")\n{blocking_command}\n',
    )
    with block_build(project, *args):
        project.edit_source("model.cfg", "layers=2", "layers=6")
        (project.src / "todo.md").write_text("tune the batch size\n")
    project.run_build(*args)
    assert read_packaged_text(project, "model.cfg") == EDITED_MODEL
    project.check_doit("clean")
    diff = project.check_doit("diff:demo").output
    assert "+layers=6" in diff
    assert "+tune the batch size" in diff


@pytest.mark.parametrize("switched_key", ["option", "version"])
def test_modification_that_the_recipe_also_makes_survives_a_round_trip(project, switched_key):
    project.write_file("upstream-2/model.cfg", EDITED_MODEL)
    fixup = {"sed": "s/layers=2/layers=6/", "files": "model.cfg"}
    set_recipe_keys(project, options={"deep": False}, prepare=[{"if deep": [fixup]}])
    project.check_doit("source:demo")
    project.edit_source("model.cfg", "layers=2", "layers=6")
    if switched_key == "version":
        project.update_recipe(version="2.0", sources="- path: upstream-2")
    project.check_doit("source:demo", f"deep={switched_key == 'option'}".lower())
    project.edit_source("model.cfg", "batch=8", "batch=64")
    project.update_recipe(version="1.10", sources="- path: upstream")
    project.run_build()
    assert read_packaged_text(project, "model.cfg") == EDITED_MODEL.replace("batch=8", "batch=64")


@pytest.mark.parametrize("args", [[], ["trace=false"]], ids=["traced", "untraced"])
def test_modification_of_a_regenerated_file_is_backed_up_with_a_notice(project, args):
    use_cmake(
        project,
        "add_custom_target(generate ALL cp model.cfg labels.txt\n"
        "  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})\n",
    )
    project.check_doit("source:demo")
    project.edit_source("labels.txt", "cat", "ocelot")
    output = project.run_build(*args).output
    (backup,) = project.root.glob("work/demo/discarded/**/labels.txt")
    assert backup.read_text() == "ocelot\n"
    assert "work/demo/src/labels.txt was overwritten" in output
    assert str(backup.relative_to(project.root)) in output


@pytest.mark.parametrize("change", ["recipe", "save", "fold"])
def test_build_that_waited_for_the_lock_does_not_use_an_outdated_recipe(project, change):
    project.write_file(
        "patches/demo/labels.patch", "--- a/labels.txt\n+++ b/labels.txt\n@@ -1 +1 @@\n-cat\n+dog\n"
    )
    project.update_recipe(prepare="- patch: labels.patch")
    project.check_doit("source:demo")
    project.edit_source("model.cfg", "layers=2", "layers=6")
    with lock_variant(project):
        process = project.start_doit("build:demo")
        first_line = process.stdout.readline()
        # A stopped process cannot acquire the lock, so the change is certain to come first.
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    try:
        assert "waiting for another run" in first_line
        if change == "recipe":
            set_recipe_keys(project, build=create_script_build("echo bird >labels.txt"))
        else:
            project.check_doit(f"{change}:demo", "name=deep" if change == "save" else "name=labels")
    finally:
        process.send_signal(signal.SIGCONT)
        output = process.communicate(timeout=120)[0]
    assert (project.src / "model.cfg").read_text() == EDITED_MODEL
    if process.returncode:
        assert "changed after it was loaded" in output
        assert "Run the command again" in output
        project.run_build()
    assert read_packaged_text(project, "model.cfg") == EDITED_MODEL
    assert read_packaged_text(project, "labels.txt") == (
        "bird\n" if change == "recipe" else "dog\n"
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("base.json", '{"model.cfg": '),
        ("base.json", None),
        ("notes.json", "\0" * 64),
        ("notes.json", None),
        ("journal.json", ""),
    ],
    ids=lambda value: "missing" if value is None else value if ".json" in value else "corrupt",
)
def test_invalid_tree_state_is_an_error_whose_recovery_advice_works(project, name, content):
    project.check_doit("source:demo")
    project.edit_source("model.cfg", "layers=2", "layers=6")
    state_path = project.root / "work/demo/.state/tree" / name
    if content is None:
        state_path.unlink()
    else:
        state_path.write_text(content)

    output = project.run_expecting_failure()
    assert f"work/demo/.state/tree/{name}" in output
    assert "Rename work/demo/src to work/demo/src.old and build again" in output

    old_tree = project.src.rename(project.src.with_name("src.old"))
    project.run_build()
    assert {path.name: path.read_text() for path in project.src.iterdir()} == UPSTREAM_FILES
    shutil.copy(old_tree / "model.cfg", project.src)
    assert "+layers=6" in project.check_doit("diff:demo").output


@pytest.mark.parametrize(
    "patterns",
    [
        ["project/work/demo/.state/steps/*", "project/work/.last-build.json"],
        ["project/work/demo/.state/**/*.index"],
        ["project/work/demo/.state/build/*.json"],
        ["project/work/demo/.state/build/configuration.json"],
        ["project/work/.objects/*/*", "cache/objects/*/*"],
    ],
    ids=["step-results", "indexes", "build-records", "configuration", "content-store"],
)
def test_corrupt_derived_state_is_rebuilt(project, tmp_path, patterns):
    # The build modifies labels.txt in the build directory, so a rebuild reads the content store.
    build = create_script_build("echo dog >>labels.txt", configure="echo fp16 >precision.txt")
    set_recipe_keys(project, build=build)
    project.run_build()
    paths = [path for pattern in patterns for path in tmp_path.glob(pattern)]
    assert paths
    for path in paths:
        path.write_bytes(b"\xff\0 corrupt")
    project.edit_source("model.cfg", "layers=2", "layers=6")
    project.run_build()
    assert project.read_members() == {
        "share/labels.txt": b"cat\ndog\n",
        "share/model.cfg": EDITED_MODEL.encode(),
        "share/precision.txt": b"fp16\n",
    }
    # The build did not read the blob of the unmodified model.cfg, so diff may detect it first.
    output = project.run_doit("diff:demo").output
    if "Building the package again restores it" in output:
        project.run_build()
        output = project.check_doit("diff:demo").output
    assert "-layers=2\n+layers=6" in output


@pytest.mark.parametrize(
    ("remaining_variants", "command"),
    [(["cuda"], "build"), ([], "clean")],
    ids=["renamed", "removed"],
)
def test_undefined_variant_has_its_modifications_reported_and_its_packages_deleted(
    project, remaining_variants, command
):
    packages = {"demo-${{ variant }}": {"files": "**"}}
    set_recipe_keys(project, variants={"gpu": {}}, packages=packages)
    project.check_doit("build:demo-gpu")
    modified_path = project.write_file("work/gpu/src/labels.txt", "ocelot\n")
    user_file = project.write_file("dist/demo-gpu-notes.md", "not an artifact\n")
    if remaining_variants:
        set_recipe_keys(project, variants={name: {} for name in remaining_variants})
    else:
        project.recipe_path.unlink()
    output = project.check_doit(command).output
    assert "work/gpu/src has unsaved modifications to labels.txt" in output
    assert modified_path.read_text() == "ocelot\n"
    assert list(project.root.glob("dist/*gpu*")) == [user_file]
    assert len(list(project.root.glob("dist/*.tar.zst"))) == len(remaining_variants)


# Writes


def create_private_directory_script(project):
    """Return a script that writes to HOME and TMPDIR, and logs both in work/demo/directories."""
    return (
        'test ! -e "$HOME/.toolrc"; touch "$HOME/.toolrc" "$TMPDIR/scratch"; '
        f'printf "%s\\n" "$HOME" "$TMPDIR" >>{project.src.parent}/directories'
    )


def read_private_directories(project):
    return list(map(Path, (project.src.parent / "directories").read_text().splitlines()))


def list_caller_files(project):
    return [path for name in ("HOME", "TMPDIR") for path in Path(project.env[name]).iterdir()]


def test_each_step_has_a_private_home_and_tmpdir_that_are_removed(project):
    script = create_private_directory_script(project)
    fixup = {"run": f"{script}; echo dog >labels.txt"}
    set_recipe_keys(project, prepare=[fixup], build=create_script_build(script, configure=script))
    set_package_test(project, f"{script}; false")
    assert "test:demo failed" in project.run_expecting_failure()
    directories = read_private_directories(project)
    assert len(set(directories)) == 8
    assert [path for path in directories if path.exists()] == []
    assert list_caller_files(project) == []


def test_private_directories_of_a_killed_build_are_removed_by_the_next_run(project):
    script = f"{create_private_directory_script(project)}; {create_blocking_script(project)}"
    set_recipe_keys(project, build=create_script_build(script))
    with block_build(project, kill=True):
        assert [path.is_dir() for path in read_private_directories(project)] == [True, True]
    project.run_build()
    assert [path for path in read_private_directories(project) if path.exists()] == []
    assert list_caller_files(project) == []


@requires_landlock
@pytest.mark.parametrize("command_kind", ["script", "cmake", "fixup", "test"])
def test_write_outside_the_variant_is_an_error_unless_the_path_is_writable(
    project, tmp_path, command_kind
):
    outside_path = tmp_path / "registry/models.list"
    outside_path.parent.mkdir()
    outside_path.write_text("original\n")
    script, build = f"echo demo >>{outside_path}", create_script_build()
    if command_kind == "script":
        build = create_script_build(script)
    elif command_kind == "cmake":
        write_upstream_files(project, {"register.sh": script})
        use_cmake(
            project,
            "add_custom_command(OUTPUT registered COMMAND sh ${CMAKE_SOURCE_DIR}/register.sh\n"
            "  COMMAND touch registered)\nadd_custom_target(register ALL DEPENDS registered)\n",
        )
        build = {"cmake": {}}
    elif command_kind == "fixup":
        set_recipe_keys(project, prepare=[{"run": f"{script}; echo dog >labels.txt"}])
    else:
        set_package_test(project, script)
    set_recipe_keys(project, build=build)

    output = project.run_expecting_failure()
    assert outside_path.read_text() == "original\n"
    assert f"writes outside its directories: {outside_path}" in output
    assert "build.writable" in output

    # Cover an absolute file path, and a directory path relative to the project.
    writable_path = str(outside_path) if command_kind in ("script", "test") else "../registry"
    set_recipe_keys(project, build=build | {"writable": [writable_path]})
    project.run_build()
    assert outside_path.read_text() == "original\ndemo\n"


@requires_landlock
def test_build_cannot_delete_rename_or_truncate_project_files(project):
    commands = ["rm {}/dodo.py", "mv {}/configs/demo.yaml .", "truncate -s0 {}/upstream/labels.txt"]
    script = "; ".join(f"{command.format(project.root)} || true" for command in commands)
    set_recipe_keys(project, build=create_script_build(f"{script}; false"))
    snapshot = project.take_snapshot()
    assert "writes outside its directories" in project.run_expecting_failure()
    assert snapshot.items() <= project.take_snapshot().items()


@requires_landlock
@pytest.mark.parametrize("error_prefix", ["", "-"], ids=["fatal", "ignored-by-make"])
def test_makefile_that_ignores_destdir_is_an_error_and_installs_nothing(
    project, tmp_path, error_prefix
):
    prefix = tmp_path / "prefix"
    (prefix / "share").mkdir(parents=True)
    makefile = (
        "all:\ninstall:\n\tinstall -D labels.txt $(DESTDIR)$(PREFIX)/share/labels.txt\n"
        f"\t{error_prefix}cp model.cfg {prefix}/share/model.cfg\n"
    )
    write_upstream_files(project, {"Makefile": makefile})
    set_recipe_keys(project, build={"make": {}})
    output = project.run_expecting_failure()
    assert list(prefix.rglob("*")) == [prefix / "share"]
    assert f"{prefix}/share/model.cfg" in output
    assert "must honor DESTDIR" in output
    assert project.digest_artifacts() == {}


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_untraced_test_can_use_ptrace_and_always_reruns(project):
    script = "strace -o calls -e trace=chdir sh -c 'cd /' && grep chdir calls"
    set_package_test(project, {"run": script, "trace": False})
    project.run_build()
    assert 'chdir("/")' in (project.root / "work/demo/logs/test-demo.log").read_text()
    assert project.run_build().steps == ["test:demo"]


def test_pip_configuration_and_netrc_of_the_caller_are_visible_to_tests(project):
    names = (".netrc", ".pip/pip.conf", ".config/pip/pip.conf")
    for name in (*names, ".bash_history"):
        project.write_file(f"../home/{name}", f"# content of {name}\n")
    snapshot = project.take_snapshot("../home")
    commands = [f'grep -Fx "# content of {name}" "$HOME/{name}"' for name in names]
    set_package_test(project, {"run": [*commands, 'test ! -e "$HOME/.bash_history"']})
    assert "test:demo" in project.run_build().steps
    assert project.take_snapshot("../home") == snapshot


def test_read_only_cache_works_or_is_rejected_by_name(project, tmp_path):
    cache = tmp_path / "cache"
    write_upstream_files(project, {"layer.c": "int layer_count = 2;\n"})
    set_recipe_keys(project, build=create_script_build("$CC -c layer.c"))
    project.run_build()
    project.edit_source("model.cfg", "layers=2", "layers=6")
    project.edit_source("layer.c", "2", "6")
    modes = {path: path.stat().st_mode for path in (cache, *cache.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        result = project.run_doit("build:demo", preexec_fn=drop_permission_overrides)
        assert {cache, *cache.rglob("*")} == modes.keys()
    finally:
        for path, mode in modes.items():
            path.chmod(mode)
    if result.exit_code:
        assert str(cache) in result.output
        assert "MLBUILD_CACHE" in result.output
    else:
        assert read_packaged_text(project, "model.cfg") == EDITED_MODEL


def test_read_only_output_directories_do_not_prevent_rebuild_or_clean(project):
    run = (
        'for d in modules "$HOME/go"; do mkdir -p "$d/v1"; touch "$d/v1/f"; chmod -R a-w "$d"; done'
    )
    install = f'{INSTALL_SCRIPT}; chmod -R a-w "$DESTDIR$PREFIX"'
    set_recipe_keys(project, build=create_script_build(run, install=install))
    set_package_test(project, "mkdir results; touch results/f; chmod 500 results")
    check_unprivileged_doit(project, "build:demo")
    project.edit_source("model.cfg", "layers=2", "layers=6")
    check_unprivileged_doit(project, "build:demo")
    assert read_packaged_text(project, "model.cfg") == EDITED_MODEL
    check_unprivileged_doit(project, "clean")
    assert not project.build_dir.exists()
    assert list_caller_files(project) == []


@pytest.mark.parametrize("directory_name", ["cost$center", "ml models"])
@pytest.mark.parametrize("backend", ["cmake", "make", "script"])
def test_project_path_with_special_character_works_or_is_rejected_by_name(
    tmp_path, backend, directory_name
):
    project = create_project(tmp_path, f"parent/{directory_name}")
    install = "install -D tool $DESTDIR$PREFIX/bin/demo"
    upstream_files = {
        "tool.c": '#include <stdio.h>\nint main(void) { puts("ready"); }\n',
        "Makefile": "tool:\n\t$(CC) tool.c -o tool\n"
        "install:\n\tinstall -D tool $(DESTDIR)$(PREFIX)/bin/demo\n",
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(demo C)\n"
        "add_executable(demo tool.c)\ninstall(TARGETS demo)\n",
    }
    write_upstream_files(project, upstream_files)
    section = {"run": "$CC tool.c -o tool", "install": install} if backend == "script" else {}
    set_recipe_keys(project, build={backend: section})
    result = project.run_doit("build:demo")
    assert list(project.root.parent.iterdir()) == [project.root]
    if result.exit_code:
        assert "failed with status" not in result.output
        assert directory_name in result.output
        assert ("$" if "$" in directory_name else "space") in result.output.replace(
            directory_name, ""
        )
    else:
        assert project.run_packaged_program() == "ready"


# Secrets. Each one contains SECRET_MARKER, followed by a suffix that identifies its origin.

SECRET_MARKER = "k7Qz9"


def find_leaks(project, console_outputs):
    """Return the lines with SECRET_MARKER in `console_outputs` and in the generated files."""
    texts = {f"console output {index}": text for index, text in enumerate(console_outputs)}
    patterns = ("work/*/logs/*", "work/report.html", "work/.last-build.json", "dist/*.json")
    for path in (path for pattern in patterns for path in project.root.glob(pattern)):
        texts[str(path.relative_to(project.root))] = path.read_text(errors="replace")
    return [
        f"{name}: {line[max(line.index(SECRET_MARKER) - 60, 0) :][:100]}"
        for name, text in texts.items()
        for line in text.splitlines()
        if SECRET_MARKER in line
    ]


def collect_leaks(project, inject_failure, *args):
    """Return the leaks of a successful build, then of `why` and a build after `inject_failure`."""
    outputs = [project.run_build(*args).output, project.check_doit("report").output]
    assert list(project.root.glob("dist/*.cdx.json"))
    leaks = find_leaks(project, outputs)
    inject_failure()
    outputs = [project.check_doit("why:demo", *args).output]
    assert "will run" in outputs[0]
    outputs += [project.run_expecting_failure("build:demo", *args)]
    outputs += [project.check_doit("report").output]
    return sorted({*leaks, *find_leaks(project, outputs)})


def add_user_info(url, user_info):
    return url.replace("://", f"://{user_info}@")


def test_secrets_in_variables_do_not_leak(project, server):
    def set_variables(suffix, last_command):
        project.env["PIP_INDEX_URL"] = add_user_info(server.url, f"ci:{SECRET_MARKER}pip{suffix}")
        project.env["https_proxy"] = add_user_info(server.url, f"me:{SECRET_MARKER}proxy{suffix}")
        env = {
            "REGISTRY_PASSWORD": f"{SECRET_MARKER}password{suffix}",
            "MODEL_HUB": add_user_info(server.url, f"{SECRET_MARKER}user{suffix}"),
            "HUB_HEADER": "Bearer ${{ hub_token }}",
        }
        # The first command checks that the script receives the value without redaction.
        script = f'test "${{#REGISTRY_PASSWORD}}" = {len(env["REGISTRY_PASSWORD"])}; '
        script += 'echo "error: $REGISTRY_PASSWORD $MODEL_HUB $HUB_HEADER"; env; '
        build = create_script_build(script + last_command) | {"env": env}
        set_recipe_keys(project, options={"hub_token": ""}, build=build)

    set_variables("old", "true")
    set_package_test(project, 'echo "$PIP_INDEX_URL $https_proxy"')
    option = f"hub_token={SECRET_MARKER}option"
    assert collect_leaks(project, lambda: set_variables("new", "false"), option) == []


def test_secret_in_cmake_define_does_not_leak(project):
    def set_define(suffix, message_mode):
        commands = f'message({message_mode} "license key: ${{SDK_API_KEY}}")\n'
        use_cmake(project, commands, defines={"SDK_API_KEY": f"{SECRET_MARKER}define{suffix}"})

    set_define("old", "STATUS")
    assert collect_leaks(project, lambda: set_define("new", "FATAL_ERROR")) == []


def test_secrets_in_source_url_do_not_leak(project, server):
    def set_source(name, content):
        url = add_user_info(server.url, f"reader:{SECRET_MARKER}password")
        source = {
            "url": f"{url}/{name}?signature={SECRET_MARKER}query",
            "sha256": compute_sha256(content),
        }
        set_recipe_keys(project, sources=[source])

    server.files["/demo.tar.gz"] = archive = create_tar(UPSTREAM_FILES)
    set_source("demo.tar.gz", archive)
    assert collect_leaks(project, lambda: set_source("missing.tar.gz", b"")) == []
    assert server.requests[-1][0] == "/missing.tar.gz"


def test_token_in_url_query_of_a_variable_does_not_leak(project, server):
    env = {"WEIGHTS_URL": f"{server.url}/weights.bin?access_token={SECRET_MARKER}query"}
    set_recipe_keys(project, build=create_script_build('echo "$WEIGHTS_URL"') | {"env": env})
    assert find_leaks(project, [project.run_build().output]) == []


def test_secret_does_not_remain_in_the_log_of_a_killed_build(project):
    build = create_script_build(f'echo "$DEPLOY_TOKEN"; {create_blocking_script(project)}')
    set_recipe_keys(project, build=build | {"env": {"DEPLOY_TOKEN": f"{SECRET_MARKER}killed"}})
    with block_build(project, kill=True):
        pass
    project.check_doit("source:demo")  # recovers from the kill without overwriting the compile log
    assert find_leaks(project, []) == []
