"""Recipe and settings parsing, and the error messages for invalid input."""

import codecs
import gzip
import json
import platform
import re

import pytest

WRITE_VARIABLES_CMAKE = """
file(WRITE ${CMAKE_BINARY_DIR}/variables "${A}|${B}|${C}|${D}|${E}|$ENV{F}")
"""
MACHINE_SPECIFIC = "<machine-specific>"
# Digests that cover the architecture, or this machine's tools or their paths.
MACHINE_SPECIFIC_KEY_PARTS = (
    *("the configure command", "the build command", "the install command"),
    *("the installed Python packages", "the package's metadata", "the package's provenance"),
)
# The outputs of all other steps depend on this machine's tools.
PORTABLE_OUTPUT_STEP_KINDS = ("fetch", "patch", "fixup", "source", "_file-list", "test")


def list_tasks(project, *arguments):
    return project.check_doit("list", "--all", "--quiet", *arguments).output.split()


def test_scalars_stay_strings_and_booleans_become_cmake_on_and_off(project):
    project.publish_release(cmake=WRITE_VARIABLES_CMAKE)
    project.update_recipe(
        options="fast: true\nblas: {default: open, choices: [open, mkl]}",
        build="""
        env: {F: "a b; $(false) ${HOME}"}
        cmake:
          defines:
            A: ${{ version }}
            B: ${{ not fast }}
            C: "true"
            D: [no, 010, 1e3]
            if blas == 'mkl':
              E: ${{ blas | upper }}-${{ '${{' }}
        """,
    )
    project.check_doit("configure:demo", "blas=mkl")
    cmake_values = (project.build_dir / "variables").read_text()
    assert cmake_values == "1.10|OFF|true|no;010;1e3|MKL-${{|a b; $(false) ${HOME}"


def test_conditional_splices_lists_and_overrides_keys(project):
    project.update_recipe(
        options="extra: false",
        prepare="""
        - {name: first, write: a, text: plain}
        - if extra:
            - {name: second, write: b, text: b}
            - name: third
              if extra: {text: conditional}
              write: c
              text: plain
        """,
    )
    assert "fixup:demo:second" not in list_tasks(project)
    assert project.check_doit("source:demo", "extra=yes").steps[1:4] == [
        f"fixup:demo:{name}" for name in ("first", "second", "third")
    ]
    assert (project.src / "c").read_text() == "conditional"


def test_option_precedence_is_command_line_then_variant_then_pyproject(project):
    project.update_recipe(
        options="x: default\ny: default\nz: default",
        variants="demo: {y: variant, z: variant}\nother: {}",
        prepare="- {write: values, text: '${{ x }} ${{ y }} ${{ z }}'}",
        packages='${{ variant }}: {files: "**"}',
    )
    project.write_file("pyproject.toml", "[tool.mlbuild]\nx = 1.10\ny = 'config'\nz = 'config'\n")
    project.check_doit("source", "z=cli")
    assert (project.src / "values").read_text() == "1.10 variant cli"
    assert (project.root / "work/other/src/values").read_text() == "1.10 config cli"


def test_variants_build_concurrently_and_independently(project):
    project.update_recipe(
        options="value: 0",
        variants="demo: {}\nother: {value: 5}",
        prepare="- {replace: COMMON 0, with: 'COMMON +${{ value }}', files: include/*}",
        packages='${{ variant }}: {files: "**"}',
    )
    project.check_doit("-n", "2", "-P", "process", "build")
    assert project.run_packaged_program() == "1 2"
    assert project.read_members("other")["bin/demo"] != project.read_members()["bin/demo"]
    assert project.check_doit("build").steps == []


@pytest.mark.parametrize(
    ("sections", "line_text", "expected_fragments"),
    [
        ({"sumary": "x"}, "sumary", ["unknown key 'sumary'", "'summary'"]),
        ({"build": "cmake:\n  define: {}"}, "define:", ["unknown key 'define'", "'defines'"]),
        ({"build": "cmake: {}\nenv: {}\nenv: {A: b}"}, "A: b", ["duplicate key 'env'"]),
        ({"prepare": "- pach: x.patch"}, "pach", ["unknown key 'pach'", "'patch'"]),
        ({"prepare": "- {patch: x, sed: y}"}, "sed", ["exactly one of"]),
        ({"prepare": "- sed: s/a/b/"}, "sed", ["requires the key 'files'"]),
        ({"prepare": "- {patch: x, strip: one}"}, "strip", ["non-negative integer"]),
        ({"prepare": "- {write: ../x, text: y}"}, "write", ["stays inside"]),
        ({"prepare": "- remove: [${{ name }}]"}, "remove", ["invalid YAML", "quote a value"]),
        ({"prepare": "- remove: *.c"}, "remove", ["Quote a pattern"]),
        ({"summary": "${{ verison }}"}, "summary", ["unknown name 'verison'", "'version'"]),
        ({"summary": "${{ name"}, "summary", ["has no closing '}}'"]),
        ({"summary": "${{ 1 + }}"}, "summary", ["cannot evaluate"]),
        ({"build": "cmake: {}\nif cdua:\n  env: {}"}, "cdua", ["unknown name 'cdua'"]),
        ({"options": "jobs: 4"}, "jobs", ["is a setting"]),
        ({"variants": "demo: {blas: mkl}"}, "blas", ["unknown option 'blas'"]),
        ({"sources": "- {url: 'https://a/b', sha256: 9f2c}"}, "9f2c", ["64 hexadecimal"]),
        ({"variants": "a: {}\nb: {}"}, "files", ["package 'demo' is already", "variant"]),
        ({"prepare": "- patch: absent.patch"}, "absent", ["patches/demo/absent.patch does not"]),
    ],
)
def test_recipe_error_reports_message_and_line_number(
    project, sections, line_text, expected_fragments
):
    project.update_recipe(**sections)
    output = project.run_expecting_failure()
    for expected in (project.find_recipe_line(line_text), *expected_fragments):
        assert expected in output
    assert not project.src.exists()


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "expected a mapping of 'key: value'"),
        (b"name: a\n---\nname: b\n", "more than one"),
        (b"name: a\nsummary: caf\xe9\n", "demo.yaml:2: invalid text"),
        (b"name: a\nbuild:\n\tcmake: {}\n", "Indent with spaces"),
        ("name:\u00a0a\nversion: 1\n".encode(), "no-break space"),
        (b"a: " + b"[" * 100 + b"]" * 100, "levels"),
        (b"#" * 2**21, "larger than"),
        (
            b"a0: &a0 [x, x]\n"
            + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "200,000 values",
        ),
    ],
    ids=["empty", "two-documents", "latin-1", "tab", "nbsp", "deep", "large", "aliases"],
)
def test_malformed_or_oversized_recipe_file_is_rejected(project, content, expected_message):
    project.write_file("configs/demo.yaml", content)
    assert expected_message in project.run_expecting_failure()


def test_recipe_encoding_and_formatting_changes_rerun_no_step(project):
    project.update_recipe(prepare="- write: note\n  text: |\n    two\n    lines")
    project.check_doit("source:demo")
    original_content = project.recipe_path.read_bytes()
    for content in (
        original_content.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + original_content,
        b"---\n" + original_content + b"...\n\n",
        original_content.decode().encode("utf-16"),
        original_content.replace(b"version: 1.10", b'version:   "1.10"  # quoted'),
    ):
        project.write_file("configs/demo.yaml", content)
        assert project.check_doit("source:demo").steps == []


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("job=2", "Did you mean 'jobs'?"),
        ("jobs=0", "1 or more"),
        ("cdua=true", "Did you mean 'cuda'?"),
        ("cuda=maybe", "expected true or false"),
        ("blas=atlas", "Choose from: open, mkl."),
        ("source.nope=.", "no source 'nope'"),
    ],
)
def test_invalid_setting_is_rejected(project, argument, expected_message):
    project.update_recipe(options="cuda: false\nblas: {default: open, choices: [open, mkl]}")
    assert expected_message in project.run_expecting_failure("build:demo", argument)


def test_unknown_setting_in_pyproject_reports_line_number(project):
    project.write_file("pyproject.toml", "[tool.mlbuild]\njobs = 1\ncache = false\n")
    assert "pyproject.toml:3: unknown option or setting 'cache'" in project.run_expecting_failure()


def test_non_ascii_summary_is_escaped_on_ascii_terminal(project):
    project.update_recipe(summary="Zoë")
    project.env["PYTHONIOENCODING"] = "ascii"
    assert "Zo\\xeb" in project.check_doit("list").output


def test_invalid_recipe_does_not_affect_other_recipes(project):
    project.write_file("configs/broken.yaml", "name: broken\nverison: 1\n")
    list_output = project.check_doit("list").output
    assert "build:demo" in list_output
    assert "configs/broken.yaml:2" in list_output
    assert project.check_doit("source:demo").step_kinds == ["fetch", "source"]
    assert "configs/broken.yaml:2" in project.run_expecting_failure("build:broken")


def read_portable_step_results(project):
    """Return each step's local key and output digest, without what is specific to this machine."""
    paths = sorted(project.root.glob("work/demo/.state/steps/*.json"))
    results = {path.stem: json.loads(path.read_text()) for path in paths}
    tool_names = {
        path: f"<{label.removeprefix('tool ')}>"
        for label, path in results["toolchain-demo"]["key"].items()
        if label.startswith("tool ")
    }

    def normalize_text(text):
        text = " ".join(tool_names.get(word, word) for word in text.split(" "))
        text = re.sub(r"/python3\.\d+/", "/python<version>/", text)
        return text.replace(platform.machine(), "<arch>")

    return {
        name: {
            "key": {
                normalize_text(label): MACHINE_SPECIFIC
                if label in MACHINE_SPECIFIC_KEY_PARTS
                else normalize_text(value)
                for label, value in result["key"].items()
            },
            "output_digest": result["output_digest"]
            if name.startswith(PORTABLE_OUTPUT_STEP_KINDS)
            else MACHINE_SPECIFIC,
        }
        for name, result in results.items()
    }


def test_step_keys_do_not_change_between_releases(project, request):
    """If this fails, an upgrade makes users rebuild. Say so in the changelog, or avoid it."""
    project.write_patch("one.patch", "src/a.c", "return 1", "return 7")
    (archive,) = project.root.parent.glob("releases/*")
    project.write_file("../demo-1.10.tar", gzip.decompress(archive.read_bytes()))
    project.update_recipe(
        sources=f"- url: file://{project.root.parent}/demo-1.10.tar",
        prepare="""
        - patch: one.patch
        - {sed: s/COMMON 0/COMMON 1/, files: include/*.h}
        - {write: python/setup.py, text: "import setuptools; setuptools.setup(name='demo')"}
        """,
        build="env: {CFLAGS: -DX}\ncmake: {defines: {A: true, B: '${{ src_dir }}/x'}}",
        wheel="from: python",
        packages='demo: {files: "**", test: demo}',
    )
    project.run_build("ccache=true")
    expected = json.loads((request.path.parent / "step_keys.json").read_text())
    assert read_portable_step_results(project) == expected


def test_option_checks_requirements_and_is_enabled_by_requesting_its_package(project):
    project.update_recipe(
        options="""
        gpu: ${{ arch != 'nonesuch' }}
        extra: {default: false, requires: gpu, builds: demo-extra, help: More}
        """,
        packages='if extra:\n  demo-extra: {files: share}\ndemo: {files: "**"}',
    )
    assert "More (turns on extra)" in project.check_doit("list").output
    assert "the option 'extra' requires: gpu" in project.run_expecting_failure(
        "build:demo-extra", "gpu=false"
    )
    assert "built only with extra=true" in project.run_expecting_failure(
        "build:demo-extra", "extra=false"
    )
    assert "package:demo-extra" not in project.check_doit("build").steps
    assert project.check_doit("build:demo-extra").steps == ["package:demo-extra"]


@pytest.mark.parametrize(
    "text",
    [
        "drop:\n- &a0 [x]\n" + "".join(f"- &a{n + 1} [[[[*a{n}]]]]\n" for n in range(20)),
        f"summary: &a {'x' * 100_000}\ndrop: [{'*a,' * 20}]",
        f"options: {{a: {'x' * 100_000}}}\nsummary: {'${{ a }}' * 20}",
        f"summary: ${{{{ {'1+' * 100_000}1 }}}}",
        "summary: ${{ ('x' * 90000000) ~ ('x' * 90000000) }}",
        "summary: ${{ '{:99999999999}'.format(1) }}",
        "summary: ${{ 'aaaaaaaaaa'" + " | replace('a', 'aaaaaaaaaa')" * 12 + " }}",
    ],
    ids=["depth", "aliases", "substitutions", "terms", "repetition", "padding", "growth"],
)
def test_size_limits_hold_after_expansion(project, text):
    project.recipe_path.write_text(project.recipe_path.read_text() + text)
    assert re.search(r"configs/demo.yaml:\d+: .*exceed", project.run_expecting_failure())
