"""The TFLite recipe on a stand-in. Expected values come from running the reference script on it."""

import pytest

from standins import tensorflow_lite as standin

V8_VARIANT, V8_2_VARIANT = "tflite-android-v8a", "tflite-android-v8.2a"
MARCH_FLAGS = {V8_VARIANT: "-march=armv8-a+simd", V8_2_VARIANT: "-march=armv8.2-a+fp16+dotprod"}
DISABLED_VARIABLES = (
    "TF_DOWNLOAD_CLANG TF_ENABLE_XLA TF_NEED_CUDA TF_NEED_MPI TF_NEED_OPENCL_SYCL TF_NEED_ROCM"
)
ENABLED_VARIABLES = "TF_NEED_JEMALLOC TF_SET_ANDROID_WORKSPACE USE_DEFAULT_PYTHON_LIB_PATH"
BAZEL_ARGUMENTS = """
    --compilation_mode=opt --verbose_failures
    --config=noaws --config=nogcp --config=nohdfs --config=nokafka --config=noignite --config=nonccl
    --define=tensorflow_mkldnn_contraction_kernel=0
    --config=android_arm64 --config=monolithic --config=opt --cxxopt=-std=c++11
    --define=tflite_with_ruy=false
    //tensorflow/lite:libtensorflowlite.so
    //tensorflow/lite/examples/label_image:label_image
    //tensorflow/lite/tools/benchmark:benchmark_model
"""


@pytest.fixture
def project(tmp_path):
    return standin.create_project(tmp_path)


@pytest.fixture
def android_options(tmp_path):
    return f"android_ndk={tmp_path}/ndk", f"android_sdk={tmp_path}/sdk"


def read_build_settings(project, variant):
    return project.read_members(variant)["lib/libtensorflowlite.so"].decode().splitlines()


def test_build_matches_reference_script(project, bazel, android_options, tmp_path):
    for variant, march in MARCH_FLAGS.items():
        project.check_doit(f"build:{variant}", *android_options)
        assert project.read_configure_environment(variant) == {
            **dict.fromkeys(ENABLED_VARIABLES.split(), "1"),
            **dict.fromkeys(DISABLED_VARIABLES.split(), "0"),
            "ANDROID_API_LEVEL": "28",
            "ANDROID_BUILD_TOOLS_VERSION": "28.0.3",
            "ANDROID_NDK_API_LEVEL": "28",
            "ANDROID_NDK_HOME": f"{tmp_path}/ndk",
            "ANDROID_SDK_HOME": f"{tmp_path}/sdk",
            "CC_OPT_FLAGS": f"-O3 -DTFLITE_PROFILING_ENABLED {march}",
            "PYTHON_BIN_PATH": f"{project.tools}/python2",
        }
        assert project.get_bazel_arguments() == BAZEL_ARGUMENTS.split()
        assert {march, "TARGET_CPU=arm64-v8a"} <= set(read_build_settings(project, variant))
        assert project.list_members(variant) == [
            "bin/benchmark_model",
            "bin/label_image",
            "lib/libtensorflowlite.so",
            f"share/licenses/{variant}/LICENSE",
        ]
    assert sorted(project.digest_artifacts()) == sorted(
        f"{name}-1.13.1-1-aarch64.tar.zst" for name in MARCH_FLAGS
    )
    assert project.check_doit("build", *android_options).steps == []

    project.check_doit(
        f"build:{V8_VARIANT}",
        *android_options,
        "tf_version=2.0.0-beta1",
        "ruy=true",
        "subcommands=true",
    )
    assert {"tf_api_version=2", "tflite_with_ruy=true"} <= set(
        read_build_settings(project, V8_VARIANT)
    )
    assert "--subcommands" in project.get_bazel_arguments()
    assert f"{V8_VARIANT}-2.0.0-beta1-1.ruy-aarch64.tar.zst" in project.digest_artifacts()

    expected_digests = project.digest_artifacts()
    project.check_doit(f"dry-run:{V8_VARIANT}", *android_options, "tf_version=1.14.0")
    assert project.get_bazel_arguments() == ["--nobuild", *BAZEL_ARGUMENTS.split()]
    assert project.digest_artifacts() == expected_digests


@pytest.mark.parametrize(
    ("option", "tag", "features"),
    [
        ("tf_version=1.13.1", "v1.13.1", "features: fp16 timing\n"),
        ("tf_patches=false", "v1.13.1", "features:\n"),
        ("tf_version=1.14.0", "v1.14.0", "features:\n"),
        ("tf_version=2.0.0-beta1", "v2.0.0-beta1", "features:\n"),
    ],
)
def test_each_version_is_patched_and_accepts_pinned_bazel(
    project, android_options, option, tag, features
):
    project.check_doit(f"configure:{V8_VARIANT}", *android_options, option)
    source_directory = project.root / f"work/{V8_VARIANT}/src"
    assert (source_directory / "VERSION").read_text() == tag
    assert (source_directory / standin.FEATURES_PATH).read_text() == features


def test_missing_ndk_and_sdk_are_reported_before_configure(project):
    task_list = project.check_doit("list").output
    assert all(f"build:{variant} " in task_list for variant in MARCH_FLAGS)
    result = project.run_doit(f"build:{V8_VARIANT}")
    assert result.exit_code
    assert "android_ndk=PATH" in result.output
    assert "android_sdk=PATH" in result.output
    assert "configure" not in result.step_kinds


@pytest.mark.parametrize("revision", ["19.2.5345600", "21.18.1", "9.0.0"])
def test_unsupported_ndk_revision_is_rejected(project, android_options, tmp_path, revision):
    (tmp_path / "ndk/source.properties").write_text(f"Pkg.Revision = {revision}\n")
    output = project.run_expecting_failure(f"build:{V8_VARIANT}", *android_options)
    assert "revision 10 to 18" in output
    assert "android_sdk=PATH" not in output


@pytest.mark.parametrize("missing_directory", ["platforms/android-28", "build-tools/28.0.3"])
def test_incomplete_sdk_is_rejected(project, android_options, tmp_path, missing_directory):
    (tmp_path / "sdk" / missing_directory).rmdir()
    output = project.run_expecting_failure(f"build:{V8_VARIANT}", *android_options)
    assert "android_sdk=PATH" in output
    assert "android_ndk=PATH" not in output
