name: tensorflow-computecpp
version: 1.9
release: 8
epoch: 1
summary: TensorFlow's C library, for OpenCL devices through ComputeCpp
license: Apache-2.0
homepage: https://github.com/codeplaysoftware/tensorflow

options:
  computecpp: {default: /opt/ComputeCpp-CE, help: The absolute path of the ComputeCpp toolkit}

sources:
  - git: https://github.com/codeplaysoftware/tensorflow

prepare:
  - patch: https://raw.githubusercontent.com/archlinux/aur/e81f45232fd0f830170b5996bb79e47bbff0e3d8/python37.patch
    sha256: ef54b3783a05b5604cd8f448136567686806ad3a5759978f48549256807a8394
  - patch: https://raw.githubusercontent.com/archlinux/aur/e81f45232fd0f830170b5996bb79e47bbff0e3d8/py37.diff
    sha256: b3997091bc7a32f9e8c062a88e9148273090ebf66aeebb5dc055baa41b7aae7e
  - patch: https://raw.githubusercontent.com/archlinux/aur/e81f45232fd0f830170b5996bb79e47bbff0e3d8/gcc1.diff
    sha256: 7d9f32a46cac83ec1a7308ac380226cdf40f98830c869bcdf5feb7bf110abf9a
  # The PKGBUILD normalizes whitespace in gcc2.diff, which affects only the patch file that it adds.
  - patch: https://raw.githubusercontent.com/archlinux/aur/e81f45232fd0f830170b5996bb79e47bbff0e3d8/gcc2.diff
    sha256: 10de738141852cfebae9847b746ae9b58f3b3985561cccede929d8fbdba93551
  - patch: https://raw.githubusercontent.com/archlinux/aur/e81f45232fd0f830170b5996bb79e47bbff0e3d8/gcc3.diff
    sha256: 742abe5d8bfd3f7ce33778a08cbb233337db56238d11ac2ad07171b0d6097bfb
  - patch: https://raw.githubusercontent.com/archlinux/aur/a9e3671ad0055895e21b8d8b45277b34eaa60852/python38.patch
    sha256: b69895cfd098efacc95b1d1fffd471afa05c449f8d42964ee10b1a6fd9a75689
  - patch: https://raw.githubusercontent.com/archlinux/aur/221d2ca40de7f65600215d3743573754b7c1e56a/gcc10.patch
    sha256: 15c20b31394537051f8756707819e13f3c12da24d8aa63d3ba47e6fce4d19d95
  - patch: https://raw.githubusercontent.com/archlinux/aur/221d2ca40de7f65600215d3743573754b7c1e56a/numpy.diff
    sha256: fe4c34a66000ba3a24d7c35914dc22e95adb5efa60a58d1f0b3d3cad77fd722d
  - patch: https://raw.githubusercontent.com/archlinux/aur/a9e3671ad0055895e21b8d8b45277b34eaa60852/python310.diff
    sha256: 16bbc9d5cfd7e3888a7bda73ac4ebaab5c9c2588632eac342917f7cec745db9a
  - patch: https://raw.githubusercontent.com/archlinux/aur/a9e3671ad0055895e21b8d8b45277b34eaa60852/python310or.patch
    sha256: 7fe63476cb7b2dfe359f8ae3d894869f2329c399c6611a52449cd5dcd6f67098

toolchain:
  # Pinned because the patches support Python only up to 3.10, and this Bazel requires Java 8.
  conda: [python=3.10, numpy=1.24, setuptools, wheel, openjdk=8, cmake=3, make]
  downloads:
    - name: bazel
      url: https://archive.org/download/archlinux_pkg_bazel/bazel-0.17.2-1-x86_64.pkg.tar.xz
      sha256: 758e10caff4c1cb496d1cf49d6f4da2969b610b174276fb734b8502686d07ddd
      only: usr/bin
  checks:
    Install ComputeCpp and an OpenCL loader, and give the toolkit's full path as computecpp=PATH.: |
      test -f "$COMPUTECPP_TOOLKIT_PATH/lib/libComputeCpp.so"
      "$COMPUTECPP_TOOLKIT_PATH/bin/computecpp_info" --dump-version

build:
  env:
    PYTHON_BIN_PATH: ${{ python }}
    USE_DEFAULT_PYTHON_LIB_PATH: 1
    CC_OPT_FLAGS: -march=native -mfpmath=sse -O2 -pipe
    COMPUTECPP_TOOLKIT_PATH: ${{ computecpp }}
    COMPUTE: ":0"
    TF_NEED_COMPUTECPP: 1
    TF_NEED_OPENCL: 1
    TF_NEED_OPENCL_SYCL: 1
    # Settings that most devices support. The PKGBUILD lacks the last two, the fork's newer names.
    TF_SYCL_BITCODE_TARGET: spir64
    TF_USE_DOUBLE_SYCL: 0
    TF_USE_HALF_SYCL: 0
    TF_SYCL_USE_DOUBLE: 0
    TF_SYCL_USE_HALF: 0
    TF_CUDA_CLANG: 0
    TF_DOWNLOAD_CLANG: 0
    TF_ENABLE_XLA: 0
    TF_NEED_CUDA: 0
    TF_NEED_GCP: 0
    TF_NEED_GDR: 0
    TF_NEED_HDFS: 0
    TF_NEED_JEMALLOC: 0
    TF_NEED_KAFKA: 0
    TF_NEED_MPI: 0
    TF_NEED_S3: 0
    TF_NEED_TENSORRT: 0
    TF_NEED_VERBS: 0
    TF_SET_ANDROID_WORKSPACE: 0
  bazel:
    configure:
      - ./configure
      - tensorflow/c/generate-pc.sh --prefix=/usr --version=${{ version }}
    args: [-c, opt, --config=sycl]
    targets: ["//tensorflow:libtensorflow.so", "//tensorflow/tools/pip_package:build_pip_package"]

wheel:
  copy:
    bazel-bin: ${{ build_dir }}/bazel-bin
    tools/python_bin_path.sh: ${{ build_dir }}/tools/python_bin_path.sh
  run: bazel-bin/tensorflow/tools/pip_package/build_pip_package "$WHEEL_DIR"

drop: bin/tensorboard  # belongs to the TensorBoard package

packages:
  tensorflow-computecpp:
    copy:
      include/tensorflow/c/c_api.h: tensorflow/c/c_api.h
      lib/libtensorflow.so: ${{ build_dir }}/bazel-bin/tensorflow/libtensorflow.so
      lib/libtensorflow_framework.so: ${{ build_dir }}/bazel-bin/tensorflow/libtensorflow_framework.so
      lib/pkgconfig/tensorflow.pc: ${{ build_dir }}/tensorflow.pc
    licenses: LICENSE
    depends: [opencl-icd-loader, computecpp]
    provides: tensorflow
    conflicts: tensorflow

  python-tensorflow-computecpp:
    summary: TensorFlow's Python module for ComputeCpp, and its wheel
    files: lib/python*
    licenses: LICENSE
    depends: [python-numpy, python-protobuf, absl-py]
    optional_depends: {python-werkzeug: TensorBoard}
    provides: python-tensorflow
    conflicts: python-tensorflow
