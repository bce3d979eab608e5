"""Progress output, error messages, and the doctor, options and report tasks."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from doit_mlbuild.execution import diagnosis
from harness import PADDING, UPSTREAM_FILES, create_unified_diff
from test_systems import MAKEFILE


def build_in_terminal(project, **extra_env):
    """Build `project` in a pseudoterminal with `extra_env` set, and return the output."""
    master_fd, slave_fd = pty.openpty()
    fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    env = {**project.env, "TERM": "xterm", "NO_COLOR": "", **extra_env}
    command = [sys.executable, "-m", "doit", "build:demo"]
    process = subprocess.Popen(command, cwd=project.root, env=env, stdout=slave_fd, stderr=slave_fd)
    os.close(slave_fd)
    output = b""
    with suppress(OSError):
        while chunk := os.read(master_fd, 4096):
            output += chunk
    assert process.wait() == 0, output
    return output.decode()


def add_sleep_target(project, duration_seconds):
    project.publish_release(
        cmake=f"add_custom_target(wait ALL sleep {duration_seconds} DEPENDS demo)\n"
    )


def test_terminal_output_has_progress_bar_and_respects_no_color(project):
    add_sleep_target(project, 2)
    output = build_in_terminal(project)
    assert re.search(r"compile:demo +80% \|.*\| 4/5, \S+ so far, \S+ to go", output)
    assert "\033[32mDone in" in output
    project.edit_source("README", "demo", "edited")
    assert not re.search(r"\033\[\d+m", build_in_terminal(project, NO_COLOR="1"))


def test_piped_output_has_plain_text_heartbeat_and_summary(project):
    add_sleep_target(project, 5.2)
    output = project.run_build().output
    assert re.search(r"^   compile:demo has run for \d\.\d s: 4 of 5$", output, re.MULTILINE)
    assert re.search(r"Made dist/demo-1.10-1-\w+.tar.zst \(\d+ kB\)\nDone in .*0 of 3.*\n$", output)
    assert not set(output) & set("\033\r")
    assert project.run_build().output == "Up to date\n"


def test_verbosity_option_shows_logs_or_hides_summary(built):
    built.edit_source("src/a.c", "return 1", "return 7")
    assert "Building C object" in built.check_doit("-v", "2", "build:demo").output
    built.edit_source("src/a.c", "return 7", "return 8")
    assert "Done in" not in built.check_doit("-v", "0", "build:demo").output


@pytest.mark.parametrize("backend", ["cmake: {}", "make: {}"])
def test_compile_error_shows_source_tree_path_log_and_environment_script(project, backend):
    warning_lines = "".join(f'#warning "error: not yet {number}"\n' for number in range(60))
    project.publish_release(
        {"Makefile": MAKEFILE, "src/a.c": f"{warning_lines}int a(void) {{ return x; }}\n"}
    )
    project.update_recipe(build=f'env: {{GREETING: "it\'s $HOME"}}\n{backend}')
    project.env["PIP_INDEX_URL"] = "https://user:secret@index.invalid/"
    output = project.run_expecting_failure()
    assert re.search(
        r"^  work/demo/src/src/a.c:61:\d+: error: .x. undeclared", output, re.MULTILINE
    )
    assert "not yet" not in output
    assert "Full log: work/demo/logs/compile-demo.log" in output

    environment_script = project.root / re.search(r"environment: (.*)", output)[1]
    assert "secret" not in environment_script.read_text()
    env = project.env | {"STRAY": "1"}
    shell_output = subprocess.check_output(
        [environment_script], input='pwd; echo "$GREETING$STRAY"', env=env, text=True
    )
    assert shell_output.splitlines() == [str(project.build_dir), "it's $HOME"]


@pytest.mark.parametrize(
    ("cmake", "expected_message"),
    [
        ("nonsense()\n", "CMake Error at work/demo/src/CMakeLists.txt:9"),
        ("find_package(Nonesuch REQUIRED)\n", "CMake did not find Nonesuch"),
        ("target_link_libraries(demo nonesuch)\n", "cannot find -lnonesuch"),
        ("target_compile_options(demo PRIVATE -include x/y.h)\n", "If x/y.h belongs to a library"),
        ("target_compile_options(demo PRIVATE -Werror -Wmissing-prototypes)\n", "-Wno-error"),
    ],
)
def test_common_build_failure_reports_cause(project, cmake, expected_message):
    project.publish_release(cmake=cmake)
    assert expected_message in project.run_expecting_failure()


@pytest.mark.parametrize(
    ("output", "expected_hint"),
    [
        (
            "CMake Error at a/CMakeLists.txt:1 (cmake_minimum_required):\n"
            "  Compatibility with CMake < 3.5 has been removed from CMake.",
            "CMAKE_POLICY_VERSION_MINIMUM",
        ),
        ("host_config.h:143:2: error: #error -- unsupported GNU version! gcc", "CUDAHOSTCXX"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_52'", "does not support compute_52"),
        ("a.o:(.text+0x1): relocation truncated to fit: R_X86_64_PC32", "fewer CUDA architectures"),
        ("CMake Error at x.cmake:1 (message):\n  Each download failed!", "'fetch_content'"),
        ("Please downgrade your bazel installation to version 0.26.1", "Pin it under 'toolchain'"),
    ],
)
def test_diagnose_output_returns_hint_for_known_error(output, expected_hint):
    assert expected_hint in diagnosis.diagnose_output(output.splitlines())


def test_failed_patch_reports_rejected_hunk(project):
    text = UPSTREAM_FILES["src/a.c"].replace("spare = 0", "spare = 1")
    valid_diff = create_unified_diff("README", "demo\n", "other\n")
    invalid_diff = create_unified_diff(
        "src/a.c", text, text.replace("return 1", "return 7").replace("= 1", "= 2")
    )
    patch_path = project.write_file(
        "patches/demo/x.patch", f"A description.\n\n{valid_diff}{invalid_diff}"
    )
    project.update_recipe(prepare="- patch: x.patch")
    output = project.run_expecting_failure()
    hunk_line_number = [
        number
        for number, line in enumerate(patch_path.read_text().splitlines(), 1)
        if line[:2] == "@@"
    ][2]
    assert (
        f"{project.find_recipe_line('x.patch')} patches/demo/x.patch: the patch does not apply"
        in output
    )
    assert f"patches/demo/x.patch:{hunk_line_number}: this hunk does not match the source" in output
    assert ("-int spare = 1;" in output, "return 7" in output) == (True, False)


def test_failed_patch_reports_when_already_applied_or_fuzz_is_required(project):
    project.write_patch("x.patch", "src/a.c", "spare = 0", "spare = 1")
    project.update_recipe(prepare="- patch: x.patch")
    project.publish_release(
        {"src/a.c": UPSTREAM_FILES["src/a.c"].replace("spare = 0", "spare = 1")}
    )
    assert "already contains this change" in project.run_expecting_failure()
    project.publish_release(
        {"src/a.c": UPSTREAM_FILES["src/a.c"].replace(PADDING.splitlines()[5], "")}
    )
    assert "'fuzz: 2'" in project.run_expecting_failure()


def test_doctor_reports_all_errors_without_creating_work_directory(project):
    assert "demo is ready" in project.check_doit("doctor").output
    nvcc_script = """#!/bin/sh
    case "$*" in
    --list-gpu-code) echo sm_80 ;;
    *compute_52*) echo "nvcc fatal   : Unsupported gpu architecture 'compute_52'"; exit 1 ;;
    *) echo "host_config.h:1:2: error: #error -- unsupported GNU version!"; exit 1 ;;
    esac"""
    nvcc = project.write_file("../nvcc", nvcc_script, executable=True)
    project.update_recipe(
        prepare="- patch: absent.patch",
        toolchain="tools: nonesuch\nchecks: {Install the SDK: 'false'}",
        resources="{disk: 999T, memory: 99T}",
        build=f"env: {{CUDACXX: {nvcc}}}\ncuda: {{architectures: 52}}\ncmake: {{}}",
    )
    project.write_file("configs/other.yaml", "name: other\nverison: 1\n")
    expected_errors = ["absent.patch does not exist", "missing tools: nonesuch", "Install the SDK"]
    expected_errors += ["too new for this nvcc", "does not support compute_52"]
    doctor_output, build_output = (
        project.run_expecting_failure("doctor"),
        project.run_expecting_failure(),
    )
    assert [error for error in expected_errors if error not in build_output] == []
    expected_errors += [
        "of disk, and",
        "largest job",
        "configs/other.yaml:2: unknown key 'verison'",
    ]
    assert [error for error in expected_errors if error not in doctor_output] == []
    assert not (project.root / "work").exists()


def test_options_task_lists_options_and_variants_despite_invalid_recipe(project):
    project.update_recipe(
        options="gpu: {default: true, help: Use it}\nblas: {default: open, choices: [open, mkl]}",
        variants="demo: {}\ndemo-mkl: {blas: mkl}",
        packages='${{ variant }}: {files: "**"}',
    )
    project.write_file("configs/broken.yaml", "name: [")
    output = project.check_doit("options").output
    assert "configs/broken.yaml" in output
    assert [" ".join(line.split()) for line in output.splitlines()[-4:]] == [
        *("gpu=true Use it", "blas=open open|mkl"),
        *("variant demo builds demo", "variant demo-mkl blas=mkl builds demo-mkl"),
    ]
    assert "gpu=true" in project.check_doit("options:demo").output


def test_report_shows_steps_and_rebuild_reasons_and_escapes_html(project):
    assert "nothing has been built" in project.run_expecting_failure("report")
    project.run_build()
    project.write_file("work/demo/src/src/<b>.c", "#error <script>\n")
    project.run_expecting_failure()
    project.check_doit("report")
    html = (project.root / "work/report.html").read_text()
    assert "local modification of src/&lt;b&gt;.c added" in html.replace("&#x2f;", "/")
    assert ("#error &lt;script&gt;" in html, "<script>" in html) == (True, False)
    assert not re.search(r"""(src|href)="[^#]""", html)

    (project.src / "src/<b>.c").unlink()
    project.edit_source("src/a.c", "return 1", "return 7")
    project.run_build()
    project.run_build()
    project.check_doit("report")
    html = (project.root / "work/report.html").read_text().replace("&#x2f;", "/")
    assert ("demo: src/a.c" in html, "toolchain:demo: was up to date" in html) == (True, True)


def test_compile_commands_are_in_build_directory_and_omit_launcher(built):
    commands = json.loads((built.src.parent / "build/compile_commands.json").read_text())
    assert str(built.src / "src/a.c") in {entry["file"] for entry in commands}
    assert not any("launch" in entry["command"].split()[0] for entry in commands)


def test_unused_define_and_unmatched_pattern_log_notices(project):
    project.update_recipe(
        build="cmake: {defines: {LUOD: true, CMAKE_C_STANDARD: 11}}",
        packages="demo: {files: [bin, inclde, share]}",
    )
    notices = re.findall(r"^configs/demo.yaml:\d+: (.*)", project.run_build().output, re.MULTILINE)
    assert notices == ["the project does not use the define LUOD", "'inclde' gives demo no file"]


def test_common_usage_errors_include_hint(project):
    assert "jobs=N" in project.run_expecting_failure("build:demo", "-j2")
    assert "Did you mean 'build:demo'?" in project.run_expecting_failure("build", "demo")
    project.update_recipe(packages='demo: {files: "**", test: [demo, demo | grep Nope]}')
    assert "status 1 at line 2: grep Nope" in project.run_expecting_failure()

    pyproject_text = (
        '[build-system]\nrequires = ["nonesuch"]\nbuild-backend = "own"\nbackend-path = ["."]'
    )
    project.publish_release({"pyproject.toml": pyproject_text, "own.py": "import nonesuch"})
    project.update_recipe(wheel="from: .")
    output = project.run_expecting_failure()
    assert (
        "No module named 'nonesuch'" in output,
        "The build backend requires nonesuch" in output,
    ) == (
        True,
        True,
    )

    project.write_patch("x.patch", "src/a.c", "return 1", "return 7")
    patch_path = project.root / "patches/demo/x.patch"
    patch_path.write_text(patch_path.read_text().replace("\n+int a", "\n+int more;\n+int a"))
    project.update_recipe(prepare="- patch: x.patch")
    assert "line counts do not match its @@ header" in project.run_expecting_failure()

    project.update_recipe(version='"1.0')
    assert "Is the quote on line 2 closed?" in project.run_expecting_failure()
