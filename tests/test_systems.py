"""The Make, script and Bazel backends, and cross-compilation."""

import os
import shutil
import subprocess

import pytest

from harness import compute_sha256, create_tar, replace_text_preserving_mtime, wait_until

# Like many real Makefiles, this one does not track headers, flags or deleted source files.
MAKEFILE = """\
-include config.mk
demo: $(patsubst %.c,%.o,$(wildcard src/*.c))
\t$(CC) -o $@ $^ $(LIBS)
%.o: %.c
\t$(CC) $(CFLAGS) $(EXTRA) -Iinclude -c $< -o $@
install: demo
\tinstall -D demo $(DESTDIR)$(PREFIX)/bin/demo
"""
BAZEL_BUILD_FILE = """\
cc_binary(
    name = "demo", srcs = glob(["**/*.c", "**/*.h"]), includes = ["include"], data = ["README"]
)
genrule(name = "extra", outs = ["extra.txt"], cmd = "echo extra > $@")
"""
BAZEL_PACKAGE_TEMPLATE = "demo: {copy: {bin/demo: '${{ build_dir }}/bazel-bin/demo'%s}}"


def count_ccache_misses(project):
    env = {"CCACHE_DIR": f"{project.env['MLBUILD_CACHE']}/ccache", "PATH": os.environ["PATH"]}
    statistics = subprocess.check_output(["ccache", "--print-stats"], env=env, text=True)
    return int(dict(line.split() for line in statistics.splitlines())["cache_miss"])


def write_external_header(project, value):
    """Write a header outside the project that defines `value`, and return its directory.

    The header gets an old mtime, as after a package upgrade.
    """
    path = project.write_file("../with space/external.h", f"#define EXTERNAL {value}\n")
    os.utime(path, (10**9, 10**9))
    return path.parent.resolve()


@pytest.fixture
def makefile_project(project):
    project.publish_release(
        {
            "Makefile": MAKEFILE,
            "configure": {"text": "echo EXTRA=$(cat FLAG) >config.mk", "mode": 0o755},
            "FLAG": "-DX=3",
        }
    )
    project.update_recipe(build="make: {configure: ./configure}")
    project.run_build()
    return project


def test_makefile_with_missing_dependencies_rebuilds_correctly_and_minimally(makefile_project):
    makefile_project.edit_source("include/common.h", "0", "X")
    initial_miss_count = count_ccache_misses(makefile_project)
    assert makefile_project.run_build().step_kinds == ["source", "compile", "stage", "package"]
    assert makefile_project.run_packaged_program() == "1 5"
    assert count_ccache_misses(makefile_project) - initial_miss_count == 1
    makefile_project.edit_source("FLAG", "3", "4")
    assert "configure" in makefile_project.run_build().step_kinds
    assert makefile_project.run_packaged_program() == "1 6"
    assert makefile_project.run_build("jobs=1").steps == []
    assert "config.mk" not in makefile_project.check_doit("diff:demo").output
    (makefile_project.src / "src/a.c").unlink()
    assert "undefined reference" in makefile_project.run_expecting_failure()


@pytest.mark.parametrize("flags", ["", "-MMD"])
def test_make_tracks_external_headers_and_libraries(makefile_project, flags):
    external_dir = write_external_header(makefile_project, 5)

    def write_library(value):
        script = (
            f"echo 'int n(void) {{ return {value}; }}' | cc -xc -c - -o n.o && ar rcD libn.a n.o"
        )
        subprocess.run(
            f"{script} && touch -d 2001-01-01 libn.a",
            shell=True,
            cwd=external_dir,
            check=True,
        )

    write_library(10)
    makefile_project.publish_release(
        {"src/a.c": "#include <external.h>\nint n(void);\nint a(void) { return EXTERNAL + n(); }"}
    )
    arguments = f"""["CFLAGS={flags} -isystem '{external_dir}'", "LIBS=-L'{external_dir}' -ln"]"""
    makefile_project.update_recipe(build=f"make: {{args: {arguments}, incremental: true}}")
    makefile_project.run_build()
    assert makefile_project.run_packaged_program() == "15 2"
    write_external_header(makefile_project, 6)
    makefile_project.run_build()
    assert makefile_project.run_packaged_program() == "16 2"
    write_library(20)
    makefile_project.run_build()
    assert makefile_project.run_packaged_program() == "26 2"
    assert makefile_project.run_build().steps == []


def test_incremental_make_keeps_objects_unless_one_is_corrupt(makefile_project):
    makefile_project.update_recipe(build="make: {incremental: true}")
    makefile_project.run_build()
    original_mtime = (makefile_project.build_dir / "src/b.o").stat().st_mtime_ns
    replace_text_preserving_mtime(makefile_project.src / "src/a.c", "return 1", "return 7")
    makefile_project.run_build()
    assert makefile_project.run_packaged_program() == "7 2"
    assert (makefile_project.build_dir / "src/b.o").stat().st_mtime_ns == original_mtime
    (makefile_project.build_dir / "src/b.o").write_text("corrupt")
    assert makefile_project.run_build().step_kinds == ["compile"]
    assert makefile_project.run_packaged_program() == "7 2"


def test_killed_script_leaves_no_partial_output(project):
    project.allow_writes()
    stall = project.write_file("../stall", "")
    run = f"mkdir partial; if rm {stall}; then sleep 60; fi; $CC -Iinclude src/*.c -o demo"
    install = 'install -D demo "$DESTDIR$PREFIX/bin/demo"'
    project.update_recipe(build=f"script:\n  run: {run}\n  install: {install}\n  incremental: true")
    process = project.start_doit("build:demo")
    wait_until(lambda: not stall.exists())
    process.kill()
    process.communicate()
    project.run_build()
    assert project.run_packaged_program() == "1 2"
    assert not (project.src / "partial").exists()


def test_changing_backend_resets_build_directory(makefile_project):
    makefile_project.update_recipe(build="cmake: {}")
    makefile_project.run_build()
    assert not (makefile_project.build_dir / "src/a.o").exists()
    makefile_project.update_recipe(build="make: {}")
    makefile_project.run_build()
    assert makefile_project.read_members().keys() == {"bin/demo"}
    makefile_project.update_recipe(build="cmake: {}\nmake: {}")
    assert (
        "requires exactly one of: cmake, bazel, make, script"
        in makefile_project.run_expecting_failure()
    )


def test_bazel_builds_incrementally_and_packages_no_stale_output(project, bazel):
    external_dir = write_external_header(project, 5)
    # Bazel does not support spaces in include paths.
    external_dir = external_dir.rename(external_dir.with_name("external"))
    configure = {"text": 'echo "build --copt=-DANSWER=$ANSWER" >.bazelrc', "mode": 0o755}
    source = "#include <external.h>\nint a(void) { return ANSWER + EXTERNAL; }\n"
    project.publish_release(
        {"WORKSPACE": "", "BUILD": BAZEL_BUILD_FILE, "configure": configure, "src/a.c": source}
    )
    compiler = project.write_file(
        "../cc", f'#!/bin/sh\nexec cc -isystem {external_dir} "$@"\n', executable=True
    )
    build = f"env: {{ANSWER: 10, CC: {compiler.resolve()}}}\n"
    build += "bazel: {configure: ./configure, targets: [demo, extra]}"
    extra = ", share/extra: '${{ build_dir }}/bazel-bin/extra.txt'"
    project.update_recipe(build=build, packages=BAZEL_PACKAGE_TEMPLATE % extra)

    assert "ready to compile" in project.check_doit("fetch:demo").output
    assert not (project.build_dir / "bazel-bin").exists()
    project.run_build()
    assert project.run_packaged_program() == "15 2"
    assert next(project.build_dir.glob("bazel-bin/demo.runfiles/*/README")).read_text() == "demo\n"
    bazel.unlink()
    assert project.run_build().steps == []
    assert not bazel.exists()
    assert "has no local modifications" in project.check_doit("diff:demo").output

    replace_text_preserving_mtime(project.src / "include/common.h", "0", "1")
    assert "configure" not in project.run_build().step_kinds
    explanation = (project.root / "work/demo/logs/bazel-explain.log").read_text()
    assert [name for name in ("a.c", "b.c", "main.c") if f"src/{name}" in explanation] == ["b.c"]

    project.update_recipe(build=build.replace("10", "20").replace(", extra", ""))
    assert "bazel-bin/extra.txt: it does not exist" in project.run_expecting_failure()
    project.update_recipe(packages=BAZEL_PACKAGE_TEMPLATE % "")
    project.run_build()
    assert project.run_packaged_program() == "25 3"

    replace_text_preserving_mtime(external_dir / "external.h", "5", "6")
    project.run_build()
    assert project.run_packaged_program() == "26 3"
    project.check_doit("clean")
    assert not (project.root / "work/demo/bazel").exists()


def test_downloaded_tools_are_on_path_and_in_step_key(project, server):
    def publish_tools(word):
        server.files[f"/{word}-linux"] = program = f"#!/bin/sh\necho {word}\n".encode()
        server.files["/kit.pkg.tar.xz"] = create_tar(
            {".PKGINFO": "", "usr/bin/kit": {"text": "#!/bin/sh\necho kit\n", "mode": 0o755}},
            "",
            "xz",
        )
        binary_download = (
            f"{{url: '{server.url}/{word}-linux', file: say, sha256: {compute_sha256(program)}}}"
        )
        archive_download = f"{{url: '{server.url}/kit.pkg.tar.xz'}}"
        project.update_recipe(
            toolchain=f"downloads: [{binary_download}, {archive_download}]\ntools: say"
        )

    project.update_recipe(
        build="script: (say; kit) >output",
        packages="demo: {copy: {output: '${{ build_dir }}/output'}}",
    )
    for word in ("one", "two"):
        publish_tools(word)
        project.run_build()
        assert project.read_members() == {"output": f"{word}\nkit\n".encode()}
        assert project.run_build().steps == []
    (project.root / "work/demo/tools/say").unlink()
    assert project.run_build().step_kinds == ["toolchain"]
    assert "missing tools: say" in project.run_expecting_failure("build:demo", "toolchain=system")


def test_all_failed_checks_are_reported_before_configure(project):
    checks = """{Set kit to the SDK directory: 'test -d "$KIT"', Never: ":", Also this: "false"}"""
    project.update_recipe(
        options="kit: ''",
        toolchain=f"checks: {checks}",
        build="env: {KIT: '${{ kit }}'}\ncmake: {}",
    )
    output = project.run_expecting_failure()
    assert ("Set kit to the SDK directory" in output, "Also this" in output) == (True, True)
    assert not project.build_dir.exists()
    assert "Set kit" not in project.run_expecting_failure("build:demo", "kit=/")


@pytest.mark.skipif(
    not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])),
    reason="requires g++-aarch64-linux-gnu and qemu-user",
)
@pytest.mark.parametrize("backend", ["cmake", "make"])
def test_cross_build_uses_target_architecture_name_and_runs_tests_in_emulator(project, backend):
    project.publish_release({"Makefile": MAKEFILE})
    emulator = "qemu-aarch64 -L /usr/aarch64-linux-gnu"
    cross = f"{{arch: aarch64, triplet: aarch64-linux-gnu, emulator: {emulator}}}"
    test = """'test "$($EMULATOR "$PREFIX/bin/demo")" = "1 2"'"""
    project.update_recipe(
        build=f"cross: {cross}\n{backend}: {{}}", packages=f"demo: {{files: '**', test: {test}}}"
    )
    assert project.run_build().steps[-1] == "test:demo"
    assert list(project.digest_artifacts()) == ["demo-1.10-1-aarch64.tar.zst"]
    assert project.read_members()["bin/demo"][18] == 183  # e_machine == EM_AARCH64


def test_parallel_variants_share_ccache_entries(project):
    project.update_recipe(
        variants="demo: {}\nsecond: {}\nthird: {}", packages="${{ variant }}: {files: '**'}"
    )
    project.run_build()
    initial_miss_count = count_ccache_misses(project)
    result = project.check_doit("-n", "2", "build:second", "build:third")
    assert {"compile:second", "compile:third"} <= set(result.steps)
    assert count_ccache_misses(project) == initial_miss_count
    assert len(set(project.digest_artifacts().values())) == 1


def test_make_sees_transformed_files_as_newer_and_preserves_configure_mtimes(project):
    rules = "all: table script\ntable: table.in\n\tcp $< $@\nscript: script.in\n\tfalse\n"
    files = dict.fromkeys(["table", "table.in", "script", "script.in"], "old")
    project.publish_release(files | {"Makefile": rules})
    project.update_recipe(
        prepare="- {replace: old, with: new, files: '*.in'}",
        build="make: {configure: touch script, install: []}",
        packages="demo: {copy: {table: '${{ build_dir }}/table'}}",
    )
    project.run_build()
    assert project.read_members() == {"table": b"new"}


def test_headers_are_tracked_for_all_compiler_invocations_and_nested_clones_are_removed(project):
    commands = {
        "a": "cc -MMD -c a.c",
        "b": "cc -c b.c e.c",
        "c": "cc -Wp,-MMD,c.d -c c.c -o c.o",
        "d": "cc -MMD -shared d.c -o d.so",
        "e": "cc -S e.c",
    }
    headers = {name: project.write_file(f"../{name}.h", "").resolve() for name in commands}
    project.publish_release({f"{name}.c": f'#include "{path}"\n' for name, path in headers.items()})
    script = "; ".join(["mkdir dep", "git init -q dep", *commands.values()])
    project.update_recipe(build=f"script: {script}", packages="demo: {copy: {README: README}}")
    project.run_build()
    for header in headers.values():
        header.write_text("int changed;")
    assert ", ".join(map(str, headers.values())) in project.check_doit("why:demo").output
    assert "compile" in project.run_build().step_kinds
