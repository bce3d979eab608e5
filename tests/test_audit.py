"""ELF auditing, symbol stripping and SBOM generation."""

import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from installer.sources import WheelFile

from doit_mlbuild.packaging import elf, wheel_tags
from harness import compute_sha256
from repositories import Repository

SHARED_LIBRARY_CMAKE = """
add_library(part SHARED part.c)
target_link_libraries(demo part)
install(TARGETS part)
"""
SHARED_LIBRARY_SOURCES = {
    "part.c": "const char *file = __FILE__;\nint part(void) { return 4; }\n",
    "src/a.c": "int part(void);\nint a(void) { return part(); }\n",
}
EXTENSION_MODULE_SOURCES = {
    "python/pyproject.toml": '[project]\nname = "demo"\nversion = "1"\n',
    "python/setup.py": "import os, setuptools as s\n"
    "s.setup(ext_modules=[s.Extension('m', ['m.c'], runtime_library_dirs=[os.getcwd()])])\n",
    "python/m.c": "const char *file = __FILE__;\n",
}


def parse_elf(project, content):
    return elf.read_elf(project.write_file("../binary", content))


def make_fatbin_source(*images):
    """Return C source that emits an nvcc-style `.nv_fatbin` section containing `images`.

    Each image is a (kind, architecture) pair, where kind 1 is PTX and kind 2 is machine code.
    """
    entries = "".join(
        f".short {kind}, 257; .long 64; .quad 0; .zero 12; .long {architecture}; .zero 32; "
        for kind, architecture in images
    )
    header = f".long 0xBA55ED50; .short 1, 16; .quad {64 * len(images)}; "
    return f'__asm__(".pushsection .nv_fatbin, \\"a\\"; {header}{entries}.popsection");\n'


def test_audit_removes_work_directory_run_paths_and_adds_dependency_run_paths(project):
    project.publish_release(SHARED_LIBRARY_SOURCES, cmake=SHARED_LIBRARY_CMAKE)
    install_rpath = "${{ build_dir }}/x;/opt/kept;$ORIGIN/plugins;relative"
    project.update_recipe(
        build=f"cmake: {{defines: {{CMAKE_INSTALL_RPATH: '{install_rpath}'}}}}",
        packages="libdemo: {files: lib}\ndemo: {files: '**', depends: libdemo}",
    )
    project.run_build()
    executable = project.read_members()["bin/demo"]
    assert parse_elf(project, executable).run_paths == [
        "/opt/kept",
        "$ORIGIN/plugins",
        "$ORIGIN/../lib",
    ]
    assert (
        str(project.root).encode()
        not in executable + project.read_members("libdemo")["lib/libpart.so"]
    )
    assert project.run_build("audit=false").step_kinds == ["package", "package"]
    assert "relative" in parse_elf(project, project.read_members()["bin/demo"]).run_paths


def test_built_library_must_be_packaged_or_declared_in_needs(project):
    project.publish_release(SHARED_LIBRARY_SOURCES, cmake=SHARED_LIBRARY_CMAKE)
    project.update_recipe(drop="lib")
    assert (
        f"{project.find_recipe_line('files')} bin/demo needs libpart.so, which"
        in project.run_expecting_failure()
    )
    project.update_recipe(packages="demo: {files: '**', needs: libpart.*}")
    assert (
        "External libraries required at run time: libpart.so\n"
        in project.check_doit("install:demo", "prefix=p").output
    )


def test_audit_rejects_executable_stack(project):
    project.update_recipe(build="env: {LDFLAGS: '-Wl,-z,execstack'}\ncmake: {}")
    assert "bin/demo requests an executable stack" in project.run_expecting_failure()
    assert project.digest_artifacts() == {}


def test_audit_requires_device_code_for_each_cuda_architecture(project):
    tool_directory = project.write_file("../bin/nvcc", "#!/bin/sh\n", executable=True).parent
    project.env["PATH"] = f"{tool_directory}:{project.env['PATH']}"
    project.publish_release(
        {"src/gpu.c": make_fatbin_source((2, 80), (1, 80)) + make_fatbin_source((1, 90))}
    )
    project.update_recipe(
        options="gpu: '80'", build="cuda: {architectures: '${{ gpu }}'}\ncmake: {}"
    )
    project.run_build("gpu=80,90-virtual")
    assert "bin/demo has no device code for 90\n" in project.run_expecting_failure(
        "build:demo", "gpu=80,90"
    )


def test_wheel_binaries_are_audited_and_record_file_stays_valid(project):
    project.publish_release(EXTENSION_MODULE_SOURCES)
    project.update_recipe(wheel="from: python")
    project.run_build()
    with zipfile.ZipFile(next(project.root.glob("dist/*.whl"))) as wheel:
        extension_module = wheel.read(
            next(name for name in wheel.namelist() if name.endswith(".so"))
        )
    assert str(project.root).encode() not in extension_module
    assert not parse_elf(project, extension_module).has_symbols
    with WheelFile.open(next(project.root.glob("dist/*.whl"))) as wheel:
        wheel.validate_record()


def test_symbols_setting_strips_keeps_or_packages_debug_symbols(built):
    assert not parse_elf(built, built.read_members()["bin/demo"]).has_symbols
    assert built.run_build("symbols=keep").step_kinds == ["package"]
    assert parse_elf(built, built.read_members()["bin/demo"]).has_symbols
    built.check_doit("install:demo", "symbols=package", "prefix=p")
    assert built.read_members("demo-debug").keys() == {"bin/.debug/demo.debug"}
    assert not parse_elf(built, built.read_members()["bin/demo"]).has_symbols
    symbol_table = subprocess.check_output(
        ["nm", "-l", built.root / "p/bin/.debug/demo.debug"], text=True
    )
    (address,) = (row.split()[0] for row in symbol_table.splitlines() if " T b\t" in row)
    source_location = subprocess.check_output(
        ["addr2line", "-e", built.root / "p/bin/demo", address], text=True
    )
    assert source_location.strip().endswith("/src/src/b.c:2")
    built.check_doit("build:demo", "install:demo", "prefix=p")
    assert len(built.digest_artifacts()) == 1
    assert not (built.root / "p/bin/.debug").exists()


@pytest.fixture
def read_sbom(project):
    """Return a function that validates the project's SBOM and returns the parsed JSON."""

    def read_validated_sbom():
        text = next(project.root.glob("dist/demo-*.cdx.json")).read_text()
        assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
        assert "hunter2" not in text
        return json.loads(text)

    return read_validated_sbom


def test_sbom_matches_schema_and_lists_all_build_inputs(project, read_sbom, server, tmp_path):
    origin = Repository(tmp_path / "origin")
    server.files["/extra.txt"] = b"extra"
    project.write_patch("x.patch", "src/a.c", "return 1", "return 8")
    url = server.url.replace("//", "//user:hunter2@")
    extra_sources = f"\n- {{git: '{origin.url}', into: vendor}}\n- url: {url}/extra.txt"
    project.update_recipe(
        license="MIT or some other",
        homepage="https://example.org/a b",
        options="fast: true",
        sources=project.sections["sources"] + extra_sources,
        prepare="- patch: x.patch",
    )
    project.run_build()
    project.edit_source("README", "demo", "edited")
    project.run_build()

    sbom = read_sbom()
    package, sources = sbom["metadata"]["component"], sbom["components"]
    assert [package["hashes"][0]["content"]] == list(project.digest_artifacts().values())
    assert sources[1]["version"] == origin.head
    assert sources[2]["hashes"] == [{"alg": "SHA-256", "content": compute_sha256(b"extra")}]
    patch_digest = compute_sha256((project.root / "patches/demo/x.patch").read_bytes())
    readme_digest = compute_sha256(b"edited\n")
    assert [(item["name"], item["value"]) for item in package["properties"]] == [
        ("mlbuild:option:fast", "true"),
        ("mlbuild:option:symbols", "strip"),
        ("mlbuild:patch", f"patches/demo/x.patch sha256:{patch_digest}"),
        ("mlbuild:unsaved-edit", f"README sha256:{readme_digest}"),
    ]
    assert "C compiler" in [tool["name"] for tool in sbom["metadata"]["tools"]["components"]]
    project.check_doit("save:demo", "name=readme")
    assert project.run_build().executed_tasks[-1] == "sbom:demo"
    assert "unsaved-edit" not in str(read_sbom())


def test_dangling_symlink_does_not_satisfy_library_dependency(project):
    project.publish_release(
        SHARED_LIBRARY_SOURCES,
        cmake=SHARED_LIBRARY_CMAKE
        + "set_target_properties(part PROPERTIES VERSION 1.0 SOVERSION 1)",
    )
    project.update_recipe(packages="libdemo: {files: lib/*.1.0}\ndemo: {files: '**'}")
    assert "bin/demo needs libpart.so.1, which" in project.run_expecting_failure()


def test_audit_preserves_data_appended_to_executable(project):
    project.update_recipe(
        build="script: cc -Iinclude src/*.c -o demo && printf PAYLOAD >>demo",
        packages="demo: {copy: {bin/demo: '${{ build_dir }}/demo'}}",
    )
    project.run_build()
    assert project.read_members()["bin/demo"].endswith(b"PAYLOAD")


@pytest.mark.parametrize("dtags_flag", ["--enable-new-dtags", "--disable-new-dtags"])
@pytest.mark.parametrize(
    "new_run_paths", [[], ["$ORIGIN"], ["/a", "/b"], ["/longer/than/it/ever/was"]]
)
def test_set_run_paths_output_is_identical_to_patchelf(tmp_path, dtags_flag, new_run_paths):
    actual_path, expected_path = tmp_path / "ours.so", tmp_path / "theirs.so"
    link_command = [
        "cc",
        "-shared",
        "-xc",
        "/dev/null",
        f"-Wl,{dtags_flag},-rpath,/some/build/directory",
        "-o",
    ]
    subprocess.run([*link_command, actual_path], check=True)
    expected_path.write_bytes(actual_path.read_bytes())
    elf.set_run_paths(actual_path, elf.read_elf(actual_path), new_run_paths)
    patchelf_command = [f"{os.path.dirname(sys.executable)}/patchelf", expected_path]
    rpath_flags = ["--force-rpath"] * ("disable" in dtags_flag)
    subprocess.run(
        [*patchelf_command, *rpath_flags, "--set-rpath", ":".join(new_run_paths)], check=True
    )
    if not new_run_paths:
        subprocess.run([*patchelf_command, "--remove-rpath"], check=True)
    assert (elf.read_elf(actual_path).run_paths, actual_path.read_bytes()) == (
        new_run_paths,
        expected_path.read_bytes(),
    )


def test_files_and_links_that_depend_on_the_build_directory_are_reported(project):
    install = [
        'mkdir -p "$DESTDIR/usr"; cd "$DESTDIR/usr"; touch empty; echo /usr >clean',
        'echo "-I$BUILD_DIR" >build.pc; echo "$DESTDIR/usr" >destdir.la; gzip -k build.pc',
    ]
    build = f"script: {{run: ln -s README link, install: {install}}}"
    project.update_recipe(
        build=build, packages="demo: {files: '**', copy: {x: '${{ build_dir }}/link'}}"
    )
    output = project.run_build().output
    assert (
        "build.pc, build.pc.gz, destdir.la in demo contains the path of a build directory" in output
    )
    assert "x links to README, which demo lacks" in output
    for options in ("-s", "-sr"):
        project.update_recipe(
            build=build.replace("touch empty", f'ln {options} "$BUILD_DIR/README" link')
        )
        assert "link links to " in project.run_expecting_failure()


LIBRARY_SCRIPT = "mkdir out; cc -shared -fPIC src/a.c -o out/liba.so.1; ln -s liba.so.1 out/liba.so"


def build_library_wheel(project, copies, script=LIBRARY_SCRIPT):
    """Return the build's output, and its wheel after validating the RECORD."""
    setup = "import setuptools as s; s.setup(name='demo', version='1', packages=['demo'], "
    files = {"demo/__init__.py": "", "demo/six-1.dist-info/RECORD": "six.py,sha256=x,0\n"}
    files["setup.py"] = setup + "package_data={'demo': ['*', '*/*']})"
    project.publish_release({f"python/{name}": text for name, text in files.items()})
    project.update_recipe(build=f"script: {script}", wheel=f"{{from: python, copy: {copies}}}")
    output, (path,) = project.run_build().output, project.root.glob("dist/*.whl")
    with WheelFile.open(path) as wheel:
        wheel.validate_record()
    return output, path


def test_wheel_with_library_gets_platform_tag_and_notice_for_copied_link(project):
    project.publish_release(
        {"python/demo/NOTE": "", "other/NOTE": {"type": tarfile.SYMTYPE, "linkname": "../README"}}
    )
    output, path = build_library_wheel(project, "{demo/lib: '${{ build_dir }}/out'}")
    tag = f"py3-none-linux_{os.uname().machine}"
    assert path.name == f"demo-1-{tag}.whl"
    with zipfile.ZipFile(path) as archive:
        assert archive.read("demo-1.dist-info/WHEEL").decode().endswith(f"false\nTag: {tag}\n")
        assert "demo/six-1.dist-info/RECORD" in archive.namelist()
    assert "so demo/lib/liba.so is a full copy" in output


def test_link_copied_alone_into_wheel_has_its_target_content(project):
    module = "demo/m.cpython-399-linux-gnu.so"
    output, path = build_library_wheel(project, f"{{{module}: '${{{{ build_dir }}}}/out/liba.so'}}")
    assert ("-cp399-cp399-linux_" in path.name, "full copy" in output) == (True, False)
    with zipfile.ZipFile(path) as archive:
        assert archive.read(module).startswith(elf.MAGIC)


@pytest.mark.parametrize(
    ("platforms", "expected"),
    [
        ("manylinux_2_999_x86_64", "manylinux_2_999_x86_64"),
        ("manylinux1_x86_64.manylinux_2_999_x86_64", "manylinux_2_999_x86_64"),
        ("manylinux_2_5_x86_64", "linux_x86_64"),
        ("musllinux_1_2_x86_64", "linux_x86_64"),
        ("linux_aarch64", "linux_x86_64"),
    ],
)
def test_wheel_platform_tag_must_cover_the_architecture_and_glibc(platforms, expected):
    binaries = {"program": elf.read_elf(Path("/bin/bash"))}
    file_name = wheel_tags.correct_file_name(
        f"a-1-py3-none-{platforms}.whl", binaries, "x86_64", ""
    )
    assert file_name == f"a-1-py3-none-{expected}.whl"


@pytest.mark.parametrize(
    ("name", "expected"), [("m.so", "cp313-cp313t"), ("m.abi3.so", "cp313-abi3")]
)
def test_wheel_with_untagged_extension_module_is_tagged_for_its_python(name, expected):
    binaries = {name: elf.read_elf(Path("/bin/bash"))._replace(is_python_module=True)}
    actual = wheel_tags.correct_file_name("a-1-py3-none-any.whl", binaries, "x86_64", "python3.13t")
    assert actual == f"a-1-{expected}-linux_x86_64.whl"


def test_static_library_is_deterministic_and_gives_wheel_a_platform_tag(project):
    script = (
        "cp src/a.c a-long-member-name.c; cc -c a-*.c; ar rcsU timed.a a-*.o; ar rcsD fixed.a a-*.o"
    )
    project.update_recipe(packages="demo: {files: '**', copy: {x.a: '${{ build_dir }}/timed.a'}}")
    _, path = build_library_wheel(project, "{demo/x.a: '${{ build_dir }}/timed.a'}", script)
    assert "-linux_" in path.name
    # `ar U` also records the file type in the mode.
    actual = project.read_members()["x.a"].replace(b"100644", b"644   ")
    assert actual == (project.build_dir / "fixed.a").read_bytes()
