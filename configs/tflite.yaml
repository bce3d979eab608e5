name: tflite
version: 2.14.1
summary: TensorFlow Lite for 64-bit Arm Linux
license: Apache-2.0
homepage: https://www.tensorflow.org/lite

options:
  march: {default: armv8-a+simd, help: The value of GCC's -march}
  ruy: {default: false, help: Use ruy for all matrix multiplication}

variants:
  tflite-v8a: {march: armv8-a+simd}
  tflite-v8.2a: {march: armv8.2-a+fp16+dotprod}

sources:
  - debian: tensorflow_${{ version }}+dfsg.orig.tar.xz
    sha256: 9dfff0627def4e999f66a80d0fb57fd0651d12d525dcd67d6c24f1e9bca72b93
    only: [LICENSE, tensorflow/lite, tensorflow/tsl, third_party/eigen3, third_party/fft2d,
           tensorflow/core/kernels/eigen_*, tensorflow/core/platform, tensorflow/core/public,
           tensorflow/core/util]

  # FetchContent dependencies, each in a directory of its name. Pinned in the lockfile.
  - {into: deps/abseil-cpp, debian: abseil_20240722.0.orig.tar.gz}
  - {into: deps/cpuinfo, debian: cpuinfo_0.0~git20250327.39ea79a.orig.tar.xz}
  - {into: deps/eigen, debian: eigen3_3.4.0.orig.tar.bz2}
  - {into: deps/farmhash, debian: farmhash_0~git20190513.0d859a8.orig.tar.xz}
  - {into: deps/fft2d, debian: oourafft_1.0.orig.tar.gz}
  - {into: deps/flatbuffers, debian: flatbuffers_23.5.26+dfsg.orig.tar.xz, exclude: tests}
  - {into: deps/fxdiv, debian: fxdiv_0.0~git20200417.b408327.orig.tar.xz}
  - {into: deps/gemmlowp, debian: gemmlowp_0.0~git20211220.e844ffd.orig.tar.xz}
  - {into: deps/ml_dtypes, pypi: ml-dtypes==0.2.0, exclude: third_party}
  - {into: deps/pthreadpool, debian: pthreadpool_0.0~git20240616.560c60d.orig.tar.xz}
  - {into: deps/ruy, debian: ruy_0.0.0~git20230215.21a85fe.orig.tar.xz}

prepare:
  # Link the dependencies into one shared library. BUILD_SHARED_LIBS would produce dozens.
  - name: shared-library
    replace: add_library(tensorflow-lite
    with: add_library(tensorflow-lite SHARED
    files: tensorflow/lite/CMakeLists.txt
  # With profiling enabled, label_image fails to link without profile_buffer.cc.
  - name: profile-buffer
    sed: s|.*/profiling/time.cc|&\n  ${TFLITE_SOURCE_DIR}/profiling/profile_buffer.cc|
    files: tensorflow/lite/examples/label_image/CMakeLists.txt

build:
  cross:
    arch: aarch64
    triplet: aarch64-linux-gnu
    emulator: qemu-aarch64 -L /usr/aarch64-linux-gnu
  env:
    CFLAGS: -march=${{ march }}
    CXXFLAGS: -march=${{ march }} -DTFLITE_PROFILING_ENABLED
  cmake:
    source: tensorflow/lite
    fetch_content: deps
    targets: [tensorflow-lite, label_image, benchmark_model]
    install: false
    defines:
      CMAKE_BUILD_WITH_INSTALL_RPATH: true
      CMAKE_INSTALL_RPATH: $ORIGIN/../lib
      FLATBUFFERS_BUILD_FLATC: false
      FXDIV_SOURCE_DIR: ${{ src_dir }}/deps/fxdiv
      PTHREADPOOL_SOURCE_DIR: ${{ src_dir }}/deps/pthreadpool
      TFLITE_ENABLE_RUY: ${{ ruy }}
      TFLITE_ENABLE_XNNPACK: false

packages:
  ${{ variant }}:
    summary: TensorFlow Lite, label_image and benchmark_model for ${{ march }}
    copy:
      lib/libtensorflow-lite.so: ${{ build_dir }}/libtensorflow-lite.so
      bin/label_image: ${{ build_dir }}/examples/label_image/label_image
      bin/benchmark_model: ${{ build_dir }}/tools/benchmark/benchmark_model
      share/tflite/add.tflite: tensorflow/lite/testdata/add.bin
    licenses: LICENSE
    test: |
      $EMULATOR "$PREFIX/bin/benchmark_model" --graph="$PREFIX/share/tflite/add.tflite" 2>&1 | tee output
      grep "Inference (avg)" output
