name: mxnet2
version: 2.0.0.alpha.rc3
release: 20210913.git98e6b36
summary: The Apache MXNet 2 deep learning library
license: Apache-2.0
homepage: https://github.com/apache/incubator-mxnet

options:
  cuda: {default: true, help: "Build with CUDA, cuDNN and NCCL"}
  mxnet_cuda_arch: {default: 3.5+PTX 5.2 6.1 7.5 8.6, help: "CUDA architectures, as major.minor"}
  cuda_home: {default: /usr/local/cuda-11.4, help: The installation prefix of the CUDA toolkit}
  cuda_host_compiler: {default: c++, help: "nvcc's host compiler; cuda-gcc on Fedora"}
  sse_f16c: {default: "${{ arch in ['x86_64', 'i386', 'i486', 'i586', 'i686'] }}", help: Use SSE and F16C}
  compiler_patches: {default: true, help: Apply your copies of the spec's GCC 11 and CUDA 11 patches}

sources:
  - git: https://github.com/apache/incubator-mxnet
    commit: 98e6b36
    submodules: true
    # The system libraries replace these bundled copies.
    exclude: [include/onednn, 3rdparty/onednn, 3rdparty/openmp, 3rdparty/dmlc-core,
              3rdparty/googletest, 3rdparty/nvidia_cub]

prepare:
  # Replaces the spec's mxnet-sover.patch, which is unavailable. 2 is MXNet's major version.
  - name: soname
    append: set_target_properties(mxnet PROPERTIES SOVERSION 2)
    files: CMakeLists.txt
  # These patches are not included, and their contents are unknown. Put them in patches/mxnet2/.
  - if compiler_patches:
      - {patch: mxnet-gcc11.patch, strip: 0}
      - {patch: mxnet-cuda11.patch, strip: 0}

  # This removes 0.9.0, so the spec's rewrite of it in the installed metadata is unnecessary.
  - {name: graphviz, files: python/setup.py, replace: "graphviz<0.9.0,", with: graphviz}
  - name: system-gtest
    files: CMakeLists.txt
    sed:
      - /set(GTEST_ROOT/d
      - /add_subdirectory(${GTEST_ROOT})/d
      - s|${GTEST_ROOT}/include|${GTEST_ROOT}|
      - /set_target_properties(gtest/d  # also matches gtest_main, so the spec's line for it is omitted
  - name: system-onednn
    files: CMakeLists.txt
    sed:
      - /add_custom_command(TARGET mxnet/,/)/d
      - s/load_onednn()/find_package(DNNL REQUIRED)/
      - /set_target_properties(dnnl/d
      - s|add_subdirectory(3rdparty/onednn)|find_package(DNNL REQUIRED)|
  - name: shared-openblas
    files: cmake/Modules/FindOpenBLAS.cmake
    replace: libopenblas.a
    with: libopenblaso.so  # Fedora's OpenMP build
    optional: true  # the search text is unconfirmed at this commit
  - {name: no-tests, files: CMakeLists.txt, sed: "s/add_subdirectory(tests)/#&/"}
  - {name: int32-sizes, files: include/mxnet/libinfo.h, replace: " MSHADOW_INT64_TENSOR_SIZE", with: " 0"}
  - {name: no-werror, files: CMakeLists.txt, sed: /-Werror/d}

build:
  cmake:
    args: [-Wno-dev]
    install: false  # the install target copies headers of the removed dmlc-core
    defines:
      CMAKE_BUILD_TYPE: RelWithDebInfo
      CMAKE_SKIP_RPATH: true
      BUILD_CPP_EXAMPLES: false
      GTEST_ROOT: ${{ toolchain_dir }}/include/gtest
      USE_BLAS: Open
      USE_ONEDNN: true
      USE_OPENCV: true
      USE_OPENMP: true
      USE_GPERFTOOLS: false
      USE_INT64_TENSOR_SIZE: false
      USE_JEMALLOC: false
      USE_LIBJPEG_TURBO: false
      USE_SSE: ${{ sse_f16c }}
      USE_F16C: ${{ sse_f16c }}
      if sse_f16c:
        CMAKE_C_FLAGS: -mf16c
      USE_CUDA: ${{ cuda }}
      if cuda:
        USE_CUDNN: true
        USE_NCCL: true
        USE_FATBIN_COMPRESSION: true
        CUDA_PROPAGATE_HOST_FLAGS: false
        CMAKE_CUDA_FLAGS: --compiler-options -fPIC -Wno-deprecated-gpu-targets
        MXNET_CUDA_ARCH: ${{ mxnet_cuda_arch | replace(',', ' ') }}
        CMAKE_CUDA_ARCHITECTURES: false  # MXNet generates the architecture flags
  if cuda:
    cuda: {architectures: "${{ mxnet_cuda_arch | replace('+PTX', '') }}"}
    env:
      CUDACXX: ${{ cuda_home }}/bin/nvcc
      CUDAHOSTCXX: ${{ cuda_host_compiler }}
      LD_LIBRARY_PATH: ${{ cuda_home }}/lib64

wheel:
  from: python
  env: {MXNET_LIBRARY_PATH: "${{ build_dir }}/libmxnet.so"}  # setup.py would look in ../build

drop: mxnet  # setup.py's second copy of the library

# Libraries go in lib; the spec uses lib64.
packages:
  mxnet2:
    copy:
      lib/libmxnet.so.2: ${{ build_dir }}/libmxnet.so.2
      share/doc/mxnet2/README.md: README.md
      share/doc/mxnet2/CONTRIBUTORS.md: CONTRIBUTORS.md
    links: {lib/libmxnet.so: libmxnet.so.2}  # not in -devel: Python loads this name
    licenses: LICENSE
    if cuda:
      depends: [cuda-cudart-11-4, cuda-nvrtc-11-4, libcublas-11-4, libcufft-11-4, libcurand-11-4,
                libcusparse-11-4, libcusolver-11-4]

  mxnet2-devel:
    summary: MXNet 2's headers
    copy: {include/mxnet: include/mxnet}  # the spec's loop puts them in include/include/mxnet
    depends: mxnet2

  mxnet2-python3:
    summary: MXNet 2's Python module, and its wheel
    files: lib/python*
    links: {lib/python*/site-packages/mxnet/libmxnet.so: ../../../libmxnet.so}
    fixups:
      # Anchored, because the spec's unanchored expression turns python3 into python33.
      - {files: "**/*.py", sed: '1s|^#!/usr/bin/env python3\?$|#!/usr/bin/python3|'}
    depends: [mxnet2, python3-graphviz]
