"""Whatever a build command reads is an input, whether or not the build declares it.

Each test changes one input at a time, since a rerun for one input would hide a missed second one.
"""

import os
import shutil
import subprocess
import sys
import textwrap
import zipfile

import pytest

from harness import Result, replace_text_preserving_mtime

BUILD_STEP_KINDS = {"configure", "compile", "stage"}
CMAKE_HEADER = "cmake_minimum_required(VERSION 3.20)\nproject(demo {languages})\n"
COPY_RESULT = "demo: {copy: {result: '${{ build_dir }}/result'}}"
INSTALL_PROGRAM = 'install -D demo "$DESTDIR$PREFIX/bin/demo"'
INSTALL_RESULT = "install(FILES ${CMAKE_BINARY_DIR}/result DESTINATION .)\n"
PRINT_WORD = "#include <stdio.h>\nint main(void) { puts(WORD); }\n"
FAILING_STRACE = """\
#!/bin/sh
if [ "$1" = -h ]; then echo '  --seccomp-bpf  enable seccomp-bpf filtering'; exit; fi
echo 'strace: PTRACE_TRACEME: Operation not permitted' >&2
exit 1
"""


@pytest.fixture
def sdk(tmp_path):
    """Return a directory outside the project, with the files `color` and `unrelated`."""
    directory = tmp_path.resolve() / "sdk"
    directory.mkdir()
    (directory / "color").write_text("red")
    (directory / "unrelated").write_text("1")
    return directory


def publish_cmake_project(project, commands, files=None, languages="NONE"):
    text = CMAKE_HEADER.format(languages=languages) + textwrap.dedent(commands)
    project.publish_release({"CMakeLists.txt": text, **(files or {})})


def use_script_build(project, run, install=None, incremental=False):
    """Package what `install` installs, or else the file `result` that `run` writes."""
    keys = {"run": run, "install": install, "incremental": "true" if incremental else None}
    build = "script:\n" + "".join(f"  {key}: {text}\n" for key, text in keys.items() if text)
    project.update_recipe(build=build, packages="demo: {files: '**'}" if install else COPY_RESULT)


def prepend_to_path(project, *directories):
    project.env["PATH"] = ":".join([*map(str, directories), project.env["PATH"]])


def read_result(project):
    return " ".join(project.read_members()["result"].decode().split())


def run_program(project):
    return project.run_packaged_program()


def list_members(project):
    return set(project.read_members())


def list_cache_files(project):
    return [path for path in project.root.parent.glob("cache/packages/**/*") if path.is_file()]


def create_clone(project):
    """Return a new clone of `project` that shares its caches."""
    clone_count = len(list(project.root.parent.glob("clone-*")))
    return project.clone_project(f"clone-{clone_count}", separate_cache=False)


def check_build(project, expected, read_value=read_result, settings=()):
    """Assert that a build packages `expected`, and that a second build executes no task."""
    result = project.run_build(*settings)
    assert read_value(project) == expected, result.output
    assert project.run_build(*settings).executed_tasks == []
    return result


def check_clone(project, expected, read_value=read_result):
    clone = create_clone(project)
    result = clone.run_build()
    assert read_value(clone) == expected, result.output
    return result


def check_outside_change(project, expected, read_value=read_result):
    """Assert that both `project` and a new clone package `expected`.

    `project` publishes nothing, so the clone finds only cache entries that predate the change.
    """
    check_build(project, expected, read_value, ["package_cache=false"])
    check_clone(project, expected, read_value)


def check_unrelated_change(project, sdk):
    """Assert that files of `sdk` that no command accessed are not inputs."""
    (sdk / "unrelated").write_text("2")
    (sdk / "also-unrelated").write_text("")
    assert project.run_build().executed_tasks == []


# Undeclared inputs of custom commands


def publish_generator(project):
    files = {
        "tools/render.py": "from palette import names\nprint(names.FIRST)\n",
        "tools/palette/__init__.py": "",
        "tools/palette/names.py": "FIRST = 'red'\n",
    }
    commands = f"""
    add_custom_command(OUTPUT result COMMAND {sys.executable} ${{CMAKE_SOURCE_DIR}}/tools/render.py
                       > result)
    add_custom_target(render ALL DEPENDS result)
    {INSTALL_RESULT}"""
    publish_cmake_project(project, commands, files)


def test_generator_reruns_when_undeclared_import_changes(project):
    publish_generator(project)
    project.run_build()
    project.write_patch("tan.patch", "tools/palette/names.py", "red", "tan")
    project.update_recipe(prepare="- patch: tan.patch")
    check_build(project, "tan")
    assert BUILD_STEP_KINDS.isdisjoint(check_clone(project, "tan").step_kinds)
    # Python's bytecode cache compares only the size and the mtime.
    replace_text_preserving_mtime(project.src / "tools/palette/names.py", "tan", "sky")
    check_build(project, "sky")


def test_command_reruns_when_undeclared_generated_input_changes(project):
    commands = f"""
    add_custom_command(OUTPUT table COMMAND cp ${{CMAKE_SOURCE_DIR}}/table.in table
                       DEPENDS table.in)
    add_custom_target(first DEPENDS table)
    add_custom_command(OUTPUT result COMMAND tr a-z A-Z < table > result)
    add_custom_target(second ALL DEPENDS result)
    add_dependencies(second first)
    {INSTALL_RESULT}"""
    publish_cmake_project(project, commands, {"table.in": "red"})
    project.run_build()
    project.publish_release({"table.in": "blue"})
    check_build(project, "BLUE")
    check_clone(project, "BLUE")


def publish_external_project(project):
    """The nested Makefile has no rule that notices a deleted part."""
    makefile = "$(OUT): $(wildcard parts/*)\n\tcat $(sort $^) > $@\n"
    commands = f"""
    include(ExternalProject)
    ExternalProject_Add(vendored SOURCE_DIR ${{CMAKE_SOURCE_DIR}}/vendored CONFIGURE_COMMAND ""
        BUILD_COMMAND make -C <SOURCE_DIR> OUT=<BINARY_DIR>/joined
        INSTALL_COMMAND cp <BINARY_DIR>/joined ${{CMAKE_BINARY_DIR}}/result)
    {INSTALL_RESULT}"""
    files = {"Makefile": makefile, "parts/a": "red\n", "parts/b": "green\n"}
    publish_cmake_project(project, commands, {f"vendored/{k}": v for k, v in files.items()})


def test_external_project_rebuilds_when_file_is_edited_added_or_deleted(project):
    publish_external_project(project)
    project.run_build()
    for name, content, expected in [
        ("a", "pink\n", "pink green"),
        ("c", "blue\n", "pink green blue"),
        ("b", None, "pink blue"),
    ]:
        project.publish_release({f"vendored/parts/{name}": content})
        project.run_build()
        assert read_result(project) == expected
    assert project.run_build().executed_tasks == []
    check_clone(project, "pink blue")


# Files outside the project


def test_configure_reruns_when_outside_file_is_edited_created_or_listed(project, sdk):
    (sdk / "shape").write_text("circle")
    (sdk / "plugins").mkdir()
    (sdk / "plugins/png.plugin").touch()
    commands = f"""
    file(READ {sdk}/color color)
    execute_process(COMMAND sh -c "tr a-z A-Z < shape" WORKING_DIRECTORY {sdk}
                    OUTPUT_VARIABLE shape)
    if(EXISTS {sdk}/addons/gpu/enabled)
      set(addon gpu)
    endif()
    file(GLOB plugins RELATIVE {sdk}/plugins {sdk}/plugins/*.plugin)
    file(WRITE ${{CMAKE_BINARY_DIR}}/result "${{color}} ${{shape}} ${{addon}} ${{plugins}}")
    {INSTALL_RESULT}"""
    publish_cmake_project(project, commands)
    project.run_build()
    check_unrelated_change(project, sdk)
    replace_text_preserving_mtime(sdk / "color", "red", "tan")
    check_outside_change(project, "tan CIRCLE png.plugin")
    replace_text_preserving_mtime(sdk / "shape", "circle", "square")
    check_outside_change(project, "tan SQUARE png.plugin")
    project.write_file(sdk / "addons/gpu/enabled", "")
    check_outside_change(project, "tan SQUARE gpu png.plugin")
    (sdk / "plugins/gif.plugin").touch()
    check_outside_change(project, "tan SQUARE gpu gif.plugin;png.plugin")


def read_color_in_source_fixup(project, sdk):
    use_script_build(project, "cp README result")
    project.update_recipe(prepare=f"- run: cat {sdk}/color > README")


def read_color_in_package_fixup(project, sdk):
    use_script_build(project, "cp README result")
    fixups = f"fixups: [{{run: 'cat {sdk}/color > result'}}]"
    project.update_recipe(packages=f"{COPY_RESULT.removesuffix('}')}, {fixups}}}")


def read_color_in_cmake_install_script(project, sdk):
    script = f"""
    file(READ {sdk}/color color)
    file(WRITE $ENV{{DESTDIR}}${{CMAKE_INSTALL_PREFIX}}/result ${{color}})
    """
    publish_cmake_project(project, "install(SCRIPT finish.cmake)", {"finish.cmake": script})


def read_color_in_build_script(project, sdk):
    use_script_build(project, f"(cd {sdk} && cat color) > result")


def read_color_in_incremental_make(project, sdk):
    project.publish_release({"Makefile": f"result:\n\tcat {sdk}/color > $@\n"})
    project.update_recipe(build="make: {incremental: true, install: []}", packages=COPY_RESULT)


@pytest.mark.parametrize(
    "set_up_reader",
    [
        read_color_in_source_fixup,
        read_color_in_package_fixup,
        read_color_in_cmake_install_script,
        read_color_in_build_script,
        read_color_in_incremental_make,
    ],
)
def test_step_reruns_when_outside_file_changes(project, sdk, set_up_reader):
    set_up_reader(project, sdk)
    project.run_build()
    assert read_result(project) == "red"
    assert list_cache_files(project)
    check_unrelated_change(project, sdk)
    replace_text_preserving_mtime(sdk / "color", "red", "tan")
    check_outside_change(project, "tan")


def test_wheel_is_rebuilt_when_its_backend_reads_changed_outside_file(project, sdk):
    def read_wheel_color(project):
        (path,) = project.root.glob("dist/*.whl")
        with zipfile.ZipFile(path) as wheel:
            return wheel.read("color.txt").decode()

    backend = f"""
    import zipfile
    def build_wheel(directory, config_settings=None, metadata_directory=None):
        name = "demo-1-py3-none-any.whl"
        members = {{
            "color.txt": open("{sdk}/color").read(),
            "demo-1.dist-info/METADATA": "Metadata-Version: 2.1\\nName: demo\\nVersion: 1\\n",
            "demo-1.dist-info/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n",
        }}
        members["demo-1.dist-info/RECORD"] = "".join(path + ",,\\n" for path in members)
        with zipfile.ZipFile(directory + "/" + name, "w") as wheel:
            for path, text in members.items():
                wheel.writestr(path, text)
        return name
    """
    pyproject = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    project.publish_release(
        {"python/backend.py": textwrap.dedent(backend), "python/pyproject.toml": pyproject}
    )
    project.update_recipe(build="script: 'true'", wheel="from: python")
    project.run_build()
    assert read_wheel_color(project) == "red"
    check_unrelated_change(project, sdk)
    replace_text_preserving_mtime(sdk / "color", "red", "tan")
    check_outside_change(project, "tan", read_wheel_color)


def test_package_test_reruns_when_outside_file_changes(project, sdk):
    use_script_build(project, "printf red > result")
    test = f"""test: 'cmp "$PREFIX/result" {sdk}/color'"""
    project.update_recipe(packages=f"{COPY_RESULT.removesuffix('}')}, {test}}}")
    project.run_build()
    check_unrelated_change(project, sdk)
    replace_text_preserving_mtime(sdk / "color", "red", "tan")
    assert "differ" in project.run_expecting_failure()
    assert "differ" in create_clone(project).run_expecting_failure()
    replace_text_preserving_mtime(sdk / "color", "tan", "red")
    assert project.run_build().steps == ["test:demo"]


@pytest.mark.parametrize("backend", ["script", "cmake"])
def test_command_reruns_when_name_resolves_to_another_program(project, sdk, backend):
    def write_program(directory, word):
        project.write_file(sdk / directory / "get-color", f"#!/bin/sh\necho {word}\n", True)

    write_program("old", "red")
    write_program("other", "green")
    (sdk / "new").mkdir()
    prepend_to_path(project, sdk / "new", sdk / "old")
    if backend == "script":
        use_script_build(project, "get-color > result")
    else:
        commands = 'add_custom_command(OUTPUT result COMMAND sh -c "get-color > result" VERBATIM)\n'
        commands += f"add_custom_target(color ALL DEPENDS result)\n{INSTALL_RESULT}"
        publish_cmake_project(project, commands)
    project.run_build()
    write_program("new", "blue")
    check_outside_change(project, "blue")
    prepend_to_path(project, sdk / "other")
    check_build(project, "green")


# Compilers and ccache


def publish_c_program(project, backend, source, flags=""):
    """Compile `source` with `flags` into bin/demo, with a separate link so that ccache applies."""
    if backend == "script":
        project.publish_release({"word.c": source})
        use_script_build(project, f"cc {flags} -c word.c && cc word.o -o demo", INSTALL_PROGRAM)
    else:
        commands = f"add_compile_options({flags})\nadd_executable(demo word.c)\n"
        publish_cmake_project(project, f"{commands}install(TARGETS demo)", {"word.c": source}, "C")


@pytest.mark.parametrize("backend", ["script", "cmake"])
def test_newly_found_header_is_compiled_despite_warm_ccache(project, sdk, backend):
    source = """
    #include <vendor/color.h>
    #if __has_include("extras/shade.h")
    #define WORD "dark " COLOR
    #else
    #define WORD COLOR
    #endif
    """
    header = project.write_file(sdk / "second/vendor/color.h", '#define COLOR "red"\n')
    os.utime(header, (10**9, 10**9))  # ccache's direct mode skips a file that was just modified
    publish_c_program(project, backend, source + PRINT_WORD, f"-I{sdk}/first -I{sdk}/second")
    project.run_build()
    check_unrelated_change(project, sdk)
    project.write_file(sdk / "first/vendor/color.h", '#define COLOR "blue"\n')
    check_build(project, "blue", run_program)
    project.write_file(sdk / "second/extras/shade.h", "")
    check_outside_change(project, "dark blue", run_program)


@pytest.mark.parametrize("backend", ["script", "cmake", "cmake-created-link"])
def test_header_behind_symlink_to_outside_directory_is_an_input(project, sdk, backend):
    header = project.write_file(sdk / "word.h", '#define WORD "red"\n')
    source = f'#include "linked/word.h"\n{PRINT_WORD}'
    if backend == "cmake-created-link":
        publish_c_program(project, backend, source, "-I${CMAKE_BINARY_DIR}")
        link = f"file(CREATE_LINK {sdk} ${{CMAKE_BINARY_DIR}}/linked SYMBOLIC)"
        project.publish_release(cmake=f"\n{link}\n")
    else:
        publish_c_program(project, backend, source)
        project.update_recipe(prepare=f"- {{run: 'ln -s {sdk} linked', files: README}}")
    project.run_build()
    check_unrelated_change(project, sdk)
    replace_text_preserving_mtime(header, "red", "tan")
    check_outside_change(project, "tan", run_program)


@pytest.mark.parametrize("backend", ["script", "cmake"])
def test_object_is_rebuilt_when_incbin_file_changes(project, sdk, backend):
    source = rf"""
    __asm__(".data\nembedded: .incbin \"{sdk}/color\"\n.byte 0\n.text");
    extern char embedded[];
    #define WORD embedded
    """
    publish_c_program(project, backend, source + PRINT_WORD)
    project.run_build()
    replace_text_preserving_mtime(sdk / "color", "red", "tan")
    check_outside_change(project, "tan", run_program)


@pytest.mark.parametrize(
    ("compiler", "options"),
    [
        ("cc", "-MMD -MT custom -MF result"),
        (
            "nvcc",
            "--generate-nonsystem-dependencies-with-compile --dependency-target-name custom "
            "--dependency-output=result",
        ),
    ],
    ids=["cc", "nvcc"],
)
def test_requested_depfile_is_written_on_ccache_miss_and_hit(project, compiler, options):
    if not shutil.which(compiler):
        pytest.skip(f"requires {compiler}")
    use_script_build(project, f"{compiler} {options} -Iinclude -c src/b.c -o b.o")
    for each in (project, create_clone(project)):
        each.run_build("package_cache=false")
        words = read_result(each).replace(":", " ").split()
        assert words[0] == "custom"
        assert "include/common.h" in words


@pytest.mark.parametrize("backend", ["script", "cmake"])
def test_native_objects_are_not_reused_on_another_cpu(project, sdk, backend):
    def build_on_cpu(project, model):
        """Build in a private mount namespace, where /proc/cpuinfo names `model`."""
        cpuinfo = project.write_file(sdk / "cpuinfo", f"model name\t: {model}\nflags\t: fpu\n")
        script = 'mount --bind "$0" /proc/cpuinfo && exec "$1" -m doit build:demo'
        command = ["unshare", "-rm", "sh", "-c", script, cpuinfo, sys.executable]
        output = subprocess.check_output(
            command, cwd=project.root, env=project.env, text=True, timeout=300
        )
        assert run_program(project) == model, output
        return output

    probe = "unshare -rm mount --bind /dev/null /proc/cpuinfo"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("requires user and mount namespaces")
    # GCC asks the processor itself. This compiler asks /proc/cpuinfo, and not when it preprocesses,
    # since -march=native can change an object without changing the preprocessed source.
    compiler = f"""\
    #!/bin/bash
    if [[ " $* " == *" -march=native "* && " $* " != *" -E "* ]]; then
        read -r _ _ _ model </proc/cpuinfo
        set -- "$@" "-DCPU_MODEL=\\"$model\\""
    fi
    exec {shutil.which("cc")} "$@"
    """
    project.write_file(sdk / "bin/cc", textwrap.dedent(compiler), executable=True)
    prepend_to_path(project, sdk / "bin")
    publish_c_program(project, backend, f"#define WORD CPU_MODEL\n{PRINT_WORD}", "-march=native")
    build_on_cpu(project, "alpha")
    build_on_cpu(create_clone(project), "beta")
    build_on_cpu(project, "gamma")
    assert Result(0, build_on_cpu(project, "gamma")).executed_tasks == []


@pytest.mark.parametrize(
    "build",
    [
        "cmake: {}",
        "make: {incremental: true}",
        "script: {run: make, install: make install, incremental: true}",
    ],
    ids=["cmake", "make", "script"],
)
def test_edit_with_preserved_mtime_and_size_is_compiled(project, build):
    makefile = "demo: word.o\n\t$(CC) $< -o $@\nword.o: word.c word.h\n"
    makefile += 'install:\n\tinstall -D demo "$(DESTDIR)$(PREFIX)/bin/demo"\n'
    publish_c_program(project, "cmake", f'#include "word.h"\n{PRINT_WORD}')
    project.publish_release({"Makefile": makefile, "word.h": '#define WORD "red"\n'})
    project.update_recipe(build=build)
    project.run_build()
    replace_text_preserving_mtime(project.src / "word.h", "red", "tan")
    check_build(project, "tan", run_program)


# The package cache


@pytest.mark.parametrize("backend", ["script", "cmake"])
def test_editor_backups_reach_no_package(project, backend):
    files = {"data/kept.txt": "red\n", "data/upstream.orig": "part of the release\n"}
    publish_cmake_project(project, "install(DIRECTORY data DESTINATION .)", files)
    if backend == "script":
        use_script_build(project, "'true'", 'mkdir "$DESTDIR$PREFIX"; cp -r data "$DESTDIR$PREFIX"')
    project.check_doit("source:demo")
    for name in ("kept.txt~", ".kept.txt.swp", "#kept.txt#", "kept.txt.orig", ".idea/misc.xml"):
        project.write_file(project.src / "data" / name, "private\n")
    check_build(project, set(files), list_members)
    check_clone(project, set(files), list_members)
    assert (project.src / "data/kept.txt~").read_text() == "private\n"


@pytest.mark.parametrize("reader", ["configure", "custom_command"])
def test_result_that_depends_on_user_git_directory_is_not_published(project, reader):
    script = 'git -C "$1" symbolic-ref --short HEAD 2>/dev/null > result || echo release > result\n'
    command = "COMMAND sh ${CMAKE_SOURCE_DIR}/branch.sh ${CMAKE_SOURCE_DIR}"
    commands = {
        "configure": f"execute_process({command} WORKING_DIRECTORY ${{CMAKE_BINARY_DIR}})",
        "custom_command": f"add_custom_command(OUTPUT result {command})\n"
        "add_custom_target(branch ALL DEPENDS result)",
    }
    publish_cmake_project(project, f"{commands[reader]}\n{INSTALL_RESULT}", {"branch.sh": script})
    project.check_doit("source:demo")
    subprocess.run(["git", "init", "-q", "-b", "experiment", project.src], check=True)
    check_build(project, "experiment")
    assert list_cache_files(project) == []
    shutil.rmtree(project.src / ".git")
    project.run_build()
    assert read_result(project) == "release"


def test_cache_hit_leaves_no_outdated_files_in_build_and_stage_directories(project):
    def read_work_results():
        directories = (project.build_dir, project.build_dir.with_name("stage"))
        return {path.read_text() for each in directories for path in each.rglob("result")}

    install = 'install -D result "$DESTDIR$PREFIX/result"'
    use_script_build(project, "printf ${{ color }} > result", install)
    project.update_recipe(options="color: red")
    project.run_build()
    project.run_build("color=blue")
    assert read_work_results() == {"blue"}
    assert BUILD_STEP_KINDS.isdisjoint(check_build(project, "red").step_kinds)
    assert read_work_results() <= {"red"}
    project.check_doit("stage:demo")
    assert read_work_results() == {"red"}


# Tracing is forbidden


def check_untraced_build(project, expected, settings=()):
    result = project.run_build(*settings)
    assert read_result(project) == expected, result.output
    assert list_cache_files(project) == []
    return result


@pytest.mark.parametrize(
    ("publish_project", "path", "expected"),
    [
        (publish_generator, "tools/palette/names.py", "tan"),
        (publish_external_project, "vendored/parts/a", "tan green"),
    ],
    ids=["generator", "external_project"],
)
def test_undeclared_input_is_rebuilt_with_trace_disabled(project, publish_project, path, expected):
    publish_project(project)
    check_untraced_build(project, expected.replace("tan", "red"), ["trace=false"])
    replace_text_preserving_mtime(project.src / path, "red", "tan")
    check_untraced_build(project, expected, ["trace=false"])


@pytest.mark.parametrize(
    "set_up_reader", [read_color_in_source_fixup, read_color_in_cmake_install_script]
)
def test_failing_tracer_prints_one_notice_and_reruns_commands(project, sdk, set_up_reader):
    project.write_file(sdk / "bin/strace", FAILING_STRACE, executable=True)
    prepend_to_path(project, sdk / "bin")
    set_up_reader(project, sdk)
    for color in ("red", "tan"):
        (sdk / "color").write_text(color)
        assert check_untraced_build(project, color).output.count("cannot trace file accesses") == 1


def test_untraced_result_is_not_trusted_once_tracing_is_available(project, sdk):
    read_color_in_incremental_make(project, sdk)
    check_untraced_build(project, "red", ["trace=false"])
    replace_text_preserving_mtime(sdk / "color", "red", "tan")
    check_build(project, "tan")
    assert list_cache_files(project)
