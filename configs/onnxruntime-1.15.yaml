name: onnxruntime-1.15
version: 1.15.1
summary: ONNX Runtime 1.15 with training, MPI and oneDNN
license: MIT
homepage: https://github.com/microsoft/onnxruntime

options:
  cuda: {default: true, builds: onnxruntime-1.15-cuda, help: Build the CUDA provider}
  tensorrt: {default: false, builds: onnxruntime-1.15-tensorrt, requires: cuda, help: ONNX Runtime 1.15's TensorRT provider}
  cuda_arch:
    52-real 53-real 60-real 61-real 62-real 70-real 72-real 75-real 80-real 86-real 87-real 89-real
    90-real 90-virtual
  cuda_home: /opt/cuda
  cudnn_home: /usr
  gcc_dir: {default: "", help: The directory with a gcc and g++ that nvcc accepts. Empty means <cuda_home>/bin}
  flags: {default: -O2, help: C and C++ flags that replace makepkg's. The Debug build type does not optimize}

sources:
  - {git: https://github.com/microsoft/onnxruntime, tag: "v${{ version }}"}

prepare:
  - patch: https://raw.githubusercontent.com/horror-proton/PKGBUILDs/d7c58a500089dfb6bc99621928b2be1e13f21449/python-onnxruntime/system-dnnl.diff
    sha256: edca40a339824fe7742b4b245883a56ba402d219caae0047ce11a0dcdb05eea5
  - name: system-json
    files: &deps cmake/external/onnxruntime_external_deps.cmake
    sed: s/3.10 //g
  - name: system-date
    files: [*deps, cmake/onnxruntime_common.cmake, cmake/onnxruntime_unittests.cmake]
    sed: ['s/${DEP_SHA1_date}/&\n      FIND_PACKAGE_ARGS NAMES date/', s/date_interface/date::date-tz/g]
  - name: system-abseil
    files: cmake/external/abseil-cpp.cmake
    sed: s/ABSL_PATCH_COMMAND}/&\n    FIND_PACKAGE_ARGS NAMES absl/
  - name: system-cxxopts
    files: *deps
    sed: s/${DEP_SHA1_cxxopts}/&\n    FIND_PACKAGE_ARGS NAMES cxxopts/
  - name: system-nsync
    files: *deps
    sed: [s/NAMES nsync/&_cpp/, 282a add_library(nsync::nsync_cpp ALIAS nsync_cpp)]
  - if tensorrt:
      - name: newer-tensorboard
        files: cmake/deps.txt
        sed:
          - s/373eb09e4c5d2b3cc2493f0949dc4be6b6a45e81/00d59e65d866a6d4b9fe855dce81ee6ba8b40c4f/
          - s/67b833913605a4f3f499894ab11528a702c2b381/ff427b6a135344d86b65fa2928fbd29886eefaec/
      - name: newer-onnx-tensorrt
        files: cmake/deps.txt
        sed:
          - s/ba6a4fb34fdeaa3613bf981610c657e7b663a699/6872a9473391a73b96741711d52b98c2c3e25146/g
          - s/62119892edfb78689061790140c439b111491275/75462057c95f7fdbc256179f0a0e9e4b7be28ae3/
  # Replaces install-orttraining-files.diff. --enable_training would also rename the wheel.
  - name: training-modules
    files: setup.py
    sed:
      - /^if enable_training or/,/requirements-training/ s/if enable_training.*/if True:/
      - "/requirements-training/i if enable_training or enable_training_apis:"
  - name: gcc-12
    files: onnxruntime/contrib_ops/cuda/quantization/qordered_ops/qordered_qdq.cc
    sed: s/dims)/TensorShape(dims))/g
  - name: missing-include
    files: orttraining/orttraining/test/training_api/trainer/trainer.cc
    sed: "11a #include <iostream>"
  - name: cmake-warning
    files: cmake/onnxruntime_mlas.cmake
    sed: [s/PRIVATE  /PRIVATE /g, s/2">/2>"/g]

  # FetchContent dependencies. RE2 is bundled even if installed, because no package depends on it.
  - fetch: cmake/deps.txt
    pattern: '^(?P<name>\w+);(?P<url>[^;]+);(?P<checksum>\w+)$'
    into: deps
    rename: {microsoft_gsl: gsl}
    skip:
      [abseil_cpp, cxxopts, date, eigen, google_nsync, json, pybind11,  # installed
       b64, boost, extensions, fp16, fxdiv, google_benchmark, googlexnnpack, mimalloc,  # unused
       onnx_tensorrt, openssl, protoc_*, psimd, pthread*, rapidjson, triton, if not cuda: cutlass]
  # CMake patches only the dependencies that it downloads.
  - {patch: "${{ src_dir }}/cmake/patches/onnx/onnx.patch", in: deps/onnx, fuzz: 2, ignore_whitespace: true}
  - {patch: "${{ src_dir }}/cmake/patches/protobuf/protobuf_cmake.patch", in: deps/protobuf, fuzz: 2, ignore_whitespace: true}
  - if cuda:
      - {patch: "${{ src_dir }}/cmake/patches/cutlass/cutlass.patch", in: deps/cutlass, fuzz: 2, ignore_whitespace: true}
      - {patch: "${{ src_dir }}/cmake/patches/gsl/1064.patch", in: deps/gsl, fuzz: 2, ignore_whitespace: true, name: gsl}

build:
  env:
    CFLAGS: ${{ flags }} -D_FORTIFY_SOURCE=0
    CXXFLAGS: ${{ flags }} -D_FORTIFY_SOURCE=0 -Wno-maybe-uninitialized -Wno-error=restrict
    if cuda:
      CC: ${{ gcc_dir or cuda_home ~ '/bin' }}/gcc
      CXX: ${{ gcc_dir or cuda_home ~ '/bin' }}/g++
      CUDACXX: ${{ cuda_home }}/bin/nvcc
  if cuda:
    cuda: {architectures: "${{ cuda_arch }}"}
  cmake:
    source: cmake
    fetch_content: deps
    defines:
      CMAKE_BUILD_TYPE: Debug
      CMAKE_CXX_STANDARD: 17
      CMAKE_IGNORE_PATH: [/usr/lib/cmake/flatbuffers/, /lib/cmake/flatbuffers/, /usr/lib/cmake/protobuf/, /lib/cmake/protobuf/]
      CMAKE_SKIP_INSTALL_RPATH: false
      CMAKE_SKIP_RPATH: false
      Python_EXECUTABLE: ${{ python }}
      eigen_SOURCE_PATH: ${{ toolchain_dir }}/include/eigen3
      onnxruntime_BUILD_SHARED_LIB: true
      onnxruntime_BUILD_UNIT_TESTS: true
      onnxruntime_ENABLE_LAZY_TENSOR: false  # requires a patched PyTorch
      onnxruntime_ENABLE_PYTHON: true
      onnxruntime_ENABLE_TRAINING: true
      onnxruntime_USE_DNNL: true
      onnxruntime_USE_FULL_PROTOBUF: false  # its symbols conflict with the onnx module's
      onnxruntime_USE_MPI: true
      onnxruntime_USE_PREINSTALLED_EIGEN: true
      if cuda:
        CMAKE_CUDA_STANDARD_REQUIRED: true
        CMAKE_CXX_STANDARD_REQUIRED: true
        onnxruntime_CUDA_HOME: ${{ cuda_home }}
        onnxruntime_CUDNN_HOME: ${{ cudnn_home }}
        onnxruntime_USE_CUDA: true
        onnxruntime_USE_NCCL: true
      if tensorrt:
        onnxruntime_USE_TENSORRT: true
        onnxruntime_USE_TENSORRT_BUILTIN_PARSER: true
      # Use the system libraries. A missing library is an error instead of a download.
      FETCHCONTENT_TRY_FIND_PACKAGE_MODE: OPT_IN
      CMAKE_REQUIRE_FIND_PACKAGE_abseil_cpp: true
      CMAKE_REQUIRE_FIND_PACKAGE_cxxopts: true
      CMAKE_REQUIRE_FIND_PACKAGE_date: true
      CMAKE_REQUIRE_FIND_PACKAGE_dnnl: true
      CMAKE_REQUIRE_FIND_PACKAGE_google_nsync: true
      CMAKE_REQUIRE_FIND_PACKAGE_nlohmann_json: true
      CMAKE_REQUIRE_FIND_PACKAGE_pybind11_project: true

wheel:
  copy:
    onnxruntime: ${{ build_dir }}/onnxruntime
    requirements.txt: ${{ build_dir }}/requirements.txt

drop:
  - lib/python*/site-packages/onnxruntime/capi/libonnxruntime_providers_*  # loaded from lib

packages:
  # The audit replaces the PKGBUILD's chrpath calls, and symbols=package creates the debug package.
  if cuda:
    onnxruntime-1.15-cuda:
      summary: ONNX Runtime 1.15's CUDA provider
      files: lib/libonnxruntime_providers_cuda.so
      links: {share/licenses/onnxruntime-1.15-cuda: onnxruntime-1.15}
      depends: [gcc-libs, glibc, cudnn, nccl, openmpi, libmpi.so, nsync, abseil-cpp, cuda, libcublas.so, libcudart.so]
      conflicts: python-onnxruntime-cuda
      replaces: python-onnxruntime-cuda

  if tensorrt:
    onnxruntime-1.15-tensorrt:
      summary: ONNX Runtime 1.15's TensorRT provider
      files: lib/libonnxruntime_providers_tensorrt.so
      links: {share/licenses/onnxruntime-1.15-tensorrt: onnxruntime-1.15}
      depends: [tensorrt, nsync]

  python-onnxruntime-1.15:
    summary: ONNX Runtime 1.15's Python module, and its wheel
    files: lib/python*
    links: {share/licenses/python-onnxruntime-1.15: onnxruntime-1.15}
    depends:
      [onnxruntime-1.15, gcc-libs, glibc, abseil-cpp, openmpi, libmpi.so, nsync, python-coloredlogs,
       python-flatbuffers, python-numpy, python-sympy, python-packaging, python-setuptools, python-requests]
    optional_depends:
      python-onnx: the backend API, quantization, training, transformers and tools
      python-psutil: transformers
      python-py-cpuinfo: transformers
      python-py3nvml: transformers
      python-transformers: transformers
      python-scipy: transformers and tools
      python-pytorch: transformers, training and tools
      python-pytorch-cuda: ""
      python-cerberus: training
      python-h5py: training
      python-matplotlib: ""
      python-tensorflow-opt-cuda: ""
      python-importlib-metadata: ""

  onnxruntime-1.15:  # includes the oneDNN provider, which the Python module always loads
    files: "**"
    licenses: [LICENSE, ThirdPartyNotices.txt]
    depends: [gcc-libs, glibc, onednn, openmpi, libmpi.so, abseil-cpp, nsync]
    provides: [libonnxruntime.so, libonnxruntime_providers_shared.so]
