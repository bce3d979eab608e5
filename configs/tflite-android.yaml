name: tflite-android
version: ${{ tf_version }}
release: ${{ '1.ruy' if ruy else '1' }}
summary: TensorFlow Lite's library, label_image and benchmark_model for 64-bit Android
license: Apache-2.0
homepage: https://www.tensorflow.org/lite

options:
  android_ndk: {default: "", help: The absolute path of the Android NDK}
  android_sdk: {default: "", help: The absolute path of the Android SDK}
  tf_version: {default: 1.13.1, choices: [1.13.1, 1.14.0, 2.0.0-beta1]}
  ruy: {default: false, help: Multiply matrices with ruy}
  tf_patches: {default: true, help: Patch 1.13.1 to allow FP16 and to log timings}
  tf_python: {default: python2, help: The Python interpreter for TensorFlow's build}
  subcommands: {default: false, help: Log each command that Bazel runs}
  arm_march: {default: "", help: The -march value. Each variant sets it}

variants:
  tflite-android-v8a: {arm_march: armv8-a+simd}
  tflite-android-v8.2a: {arm_march: armv8.2-a+fp16+dotprod}

sources:
  - git: https://github.com/tensorflow/tensorflow
    tag: v${{ version }}

prepare:
  - if version == '1.13.1' and tf_patches:
      - patch: https://gist.github.com/muendelezaji/47b32812a15b622f05019b0e433de9b1/raw/0001-tflite-allow-fp16-for-fp32-models.patch
      - patch: https://gist.github.com/muendelezaji/47b32812a15b622f05019b0e433de9b1/raw/0002-tflite-label-image-log-timing-dist.patch
  # Not in the original script: this version's configure rejects Bazel later than 0.21.0.
  - if version == '1.13.1':
      - {name: allow-bazel, replace: "'0.21.0'", with: "'0.24.1'", files: configure.py, optional: true}

toolchain:
  # Also pinned for 1.13.1, for which the original script prefers any Bazel on the PATH.
  downloads:
    - url: https://github.com/bazelbuild/bazel/releases/download/0.24.1/bazel-0.24.1-linux-x86_64
      sha256: e18e2877e18a447eb5d94f5efbec375366d82af6443c6a83a93c62657a7b1c32
      file: bazel
  tools: ${{ tf_python }}
  checks:
    # The original script does not validate the NDK revision, and configure only warns.
    Give the full path of an Android NDK of revision 10 to 18 as android_ndk=PATH.: |
      grep -E '^Pkg\.Revision = 1[0-8]\.' "$ANDROID_NDK_HOME/source.properties"
    Give the full path of an Android SDK with platform 28 and build tools 28.0.3 as android_sdk=PATH.: |
      test -d "$ANDROID_SDK_HOME/platforms/android-$ANDROID_API_LEVEL"
      test -d "$ANDROID_SDK_HOME/build-tools/$ANDROID_BUILD_TOOLS_VERSION"

build:
  cross: {arch: aarch64}
  env:
    ANDROID_NDK_HOME: ${{ android_ndk }}
    ANDROID_SDK_HOME: ${{ android_sdk }}
    ANDROID_API_LEVEL: 28
    ANDROID_NDK_API_LEVEL: 28
    ANDROID_BUILD_TOOLS_VERSION: 28.0.3
    CC_OPT_FLAGS: -O3 -DTFLITE_PROFILING_ENABLED -march=${{ arm_march }}
    USE_DEFAULT_PYTHON_LIB_PATH: 1
    TF_SET_ANDROID_WORKSPACE: 1
    TF_NEED_JEMALLOC: 1
    TF_DOWNLOAD_CLANG: 0
    TF_ENABLE_XLA: 0
    TF_NEED_CUDA: 0
    TF_NEED_MPI: 0
    TF_NEED_OPENCL_SYCL: 0
    TF_NEED_ROCM: 0
  bazel:
    configure: PYTHON_BIN_PATH=$(command -v ${{ tf_python | quote }}) ./configure
    args:
      - if subcommands: [--subcommands]
      - --compilation_mode=opt
      - --verbose_failures
      - if version == '2.0.0-beta1': [--config=v2]
      - --config=noaws
      - --config=nogcp
      - --config=nohdfs
      - --config=nokafka
      - --config=noignite
      - --config=nonccl
      - --define=tensorflow_mkldnn_contraction_kernel=0
      - --config=android_arm64
      - --config=monolithic
      - --config=opt
      - --cxxopt=-std=c++11
      - --define=tflite_with_ruy=${{ 'true' if ruy else 'false' }}
    targets:
      - //tensorflow/lite:libtensorflowlite.so
      - //tensorflow/lite/examples/label_image:label_image
      - //tensorflow/lite/tools/benchmark:benchmark_model

packages:
  ${{ variant }}:
    summary: TensorFlow Lite and two of its programs, for Android on ${{ arm_march }}
    # The original script copies these files to one directory, without the license.
    copy:
      lib/libtensorflowlite.so: ${{ build_dir }}/bazel-bin/tensorflow/lite/libtensorflowlite.so
      bin/label_image: ${{ build_dir }}/bazel-bin/tensorflow/lite/examples/label_image/label_image
      bin/benchmark_model: ${{ build_dir }}/bazel-bin/tensorflow/lite/tools/benchmark/benchmark_model
    licenses: LICENSE
