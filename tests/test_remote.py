"""Distributed builds: ccache remote storage, distcc and the Bazel remote cache."""

import pytest

from test_systems import BAZEL_BUILD_FILE, BAZEL_PACKAGE_TEMPLATE, MAKEFILE


@pytest.mark.parametrize("build", ["cmake: {}", "make: {}"])
def test_ccache_remote_storage_is_shared_and_outage_is_tolerated(project, nginx, build):
    project.publish_release({"Makefile": MAKEFILE})
    project.update_recipe(build=build)
    remote_setting = f"ccache_remote={nginx.url.replace('//', '//user:secret@')}"
    assert "ccache hit 0 of 3" in project.run_build(remote_setting).output
    second = project.clone_project("second")
    assert "ccache hit 3 of 3" in second.run_build(remote_setting).output
    assert second.digest_artifacts() == project.digest_artifacts()

    stored_files = nginx.list_stored_files()
    second.edit_source("src/a.c", "return 1", "return 7")
    second.run_build(remote_setting, "upload=false")
    assert nginx.list_stored_files() == stored_files

    nginx.stop()
    second.edit_source("src/a.c", "return 7", "return 8")
    output = second.run_build(remote_setting).output
    assert ("compiled without it" in output, second.run_packaged_program()) == (True, "8 2")
    assert "secret" not in output
    assert not any(b"secret" in content for content, _ in second.take_snapshot("work").values())


def test_object_from_concurrently_modified_source_is_not_uploaded(project, nginx):
    project.allow_writes()
    trigger = project.write_file("../trigger", "")
    script = f"""#!/bin/sh
    case "$*" in *" -E "*) ;; *"-c "*/a.c)
        rm {trigger} 2>/dev/null && sed -i 's/return 1/return 7/' {project.src}/src/a.c ;;
    esac
    exec cc "$@"
    """
    compiler = project.write_file("../cc", script, executable=True)
    project.update_recipe(build=f"env: {{CC: {compiler}}}\ncmake: {{}}")
    settings = (f"ccache_remote={nginx.url}", f"package_cache={nginx.url}")
    project.run_build(*settings)
    assert not trigger.exists()
    second = project.clone_project("second")
    assert "ccache hit 2 of 3" in second.run_build(*settings).output
    assert second.run_packaged_program() == "1 2"


@pytest.mark.parametrize("ccache", ["true", "false"])
def test_distcc_compiles_remotely_and_falls_back_to_local(project, distccd, ccache):
    settings = (f"distcc={distccd.address}/4", f"ccache={ccache}")
    project.run_build(*settings)
    assert (distccd.count_compiled_jobs() > 0, project.run_packaged_program()) == (True, "1 2")
    assert project.run_build(f"ccache={ccache}").steps == []
    local = project.clone_project("local")
    local.run_build(f"ccache={ccache}")
    assert local.digest_artifacts() == project.digest_artifacts()

    distccd.stop()
    project.edit_source("include/common.h", "0", "5")
    project.run_build(*settings)
    assert project.run_packaged_program() == "1 7"


def test_bazel_remote_cache_is_shared_and_keyed_on_system_headers(project, bazel, nginx):
    header = project.write_file("../external/external.h", "#define EXTERNAL 5\n").resolve()
    # The first link receives SIGKILL, which simulates the OOM killer.
    kill_once_script = (
        f'case "$*" in *.params*) mkdir {project.src}/../once 2>/dev/null && kill -9 $$ ;; esac'
    )
    script = f'#!/bin/sh\n{kill_once_script}\nexec cc -isystem {header.parent} "$@"\n'
    compiler = project.write_file("../cc", script, executable=True).resolve()
    source = "#include <external.h>\nint a(void) { return EXTERNAL; }\n"
    project.publish_release({"WORKSPACE": "", "BUILD": BAZEL_BUILD_FILE, "src/a.c": source})
    build = f"env: {{CC: {compiler}, CXX: {compiler}}}\n"
    build += "bazel: {targets: demo, args: --spawn_strategy=local}"
    project.update_recipe(build=build, packages=BAZEL_PACKAGE_TEMPLATE % "")
    settings = (f"bazel_remote_cache={nginx.url}", "memory=900M", "jobs=2")
    assert "Bazel ran out of memory; retrying with jobs=1" in project.run_build(*settings).output
    assert "--local_ram_resources=900 " in bazel.read_text()

    second = project.clone_project("second")
    second.run_build(*settings)
    assert "4 remote cache hit" in (second.root / "work/demo/logs/compile-demo.log").read_text()
    header.write_text("#define EXTERNAL 6\n")
    second.run_build(*settings)
    assert second.run_packaged_program() == "6 2"

    nginx.stop()
    second.edit_source("src/b.c", "2 +", "3 +")
    assert "building without it" in second.run_build(*settings).output
    assert second.run_packaged_program() == "6 3"


def test_bazel_outputs_are_packaged_with_a_grpc_cache(project, bazel):
    import grpc_cache

    rule = 'genrule(name = "demo", outs = ["text"], cmd = "echo made >$@")\n'
    project.publish_release({"WORKSPACE": "", "BUILD": rule})
    packages = "demo: {copy: {text: '${{ build_dir }}/bazel-bin/text'}}"
    project.update_recipe(build="bazel: {targets: demo}", packages=packages)
    with grpc_cache.serve_cache() as (url, methods):
        project.run_build(f"bazel_remote_cache={url}")
    assert (project.read_members(), "UpdateActionResult" in methods) == ({"text": b"made\n"}, True)


def test_bazelisk_downloads_once_for_all_steps_and_projects(project):
    script = """#!/bin/sh
    home=${BAZELISK_HOME:-$HOME/.cache/bazelisk}
    [ -e "$home/bazel" ] || { mkdir -p "$home" && touch "$home/bazel" && echo downloading; }
    for option; do case $option in --build_event_json_file=*) touch "${option#*=}";; esac; done
    """
    directory = project.write_file("../bin/bazel", script, executable=True).parent
    project.env["PATH"] = f"{directory}:{project.env['PATH']}"
    project.update_recipe(build="bazel: {configure: bazel version, targets: demo}")
    logs = []
    for each in (project, project.clone_project("clone", separate_cache=False)):
        each.check_doit("compile:demo")
        logs += [path.read_text() for path in each.root.glob("work/demo/logs/*.log")]
    assert "".join(logs).count("downloading") == 1
