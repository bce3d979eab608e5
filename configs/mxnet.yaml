name: mxnet
version: 1.7.0
release: 2
summary: The Apache MXNet deep learning library
license: Apache-2.0
homepage: https://mxnet.apache.org/

# The variant name selects CUDA and MKL. An option would be overridden by another recipe's `cuda=`.
variants: {mxnet: {}, mxnet-cuda: {}, mxnet-mkl: {}, mxnet-mkl-cuda: {}}

options:
  mxnet_cuda_arch: {default: 5.0 6.0 7.0 7.5 8.0, help: "CUDA architectures, as major.minor"}
  cuda_home: {default: /opt/cuda, help: "The CUDA prefix. Its bin directory is searched first for nvcc, gcc and g++"}
  mkl_root: {default: /opt/intel/mkl, help: The installation prefix of MKL}

sources:
  - git: https://github.com/apache/incubator-mxnet
    tag: ${{ version }}
    submodules: true
    exclude: 3rdparty/nvidia_cub  # CUDA 11 includes CUB
  - name: gcc10-link-fix
    git: https://github.com/apache/incubator-mxnet
    commit: 78e31d66d19e385ca4ef73245ce79a47e375d8d1
    only: src/operator/tensor/elemwise_binary_broadcast_op_basic.cc

prepare:
  - name: config
    copy: config/distribution/linux_${{ 'cu102' if 'cuda' in variant else 'cpu' }}.cmake
    to: config.cmake
  - if 'mkl' not in variant:
      - name: cblas
        files: config.cmake
        append: |
          list(APPEND mshadow_LINKER_LIBS -lcblas -fopenmp)
          add_definitions("-DMSHADOW_USE_MKL=0")
          add_definitions("-DMSHADOW_USE_CBLAS=1")
  - if 'mkl' in variant:
      # The build overwrites these dangling symlinks, which would count as local modifications.
      - name: generated-headers
        remove: [include/mkldnn/dnnl_config.h, include/mkldnn/dnnl_version.h]
        optional: true

toolchain:
  checks:
    # Without Cython, setup.py only warns and omits the compiled bindings.
    Install Cython for the Python that runs doit.: '"$PYTHON" -c "import Cython"'

build:
  cmake:
    defines:
      # As in the PKGBUILD: config.cmake sets Distribution too late to take effect. MXNet adds -O3.
      CMAKE_BUILD_TYPE: ""
      if 'mkl' in variant:
        USE_BLAS: mkl
        USE_MKL_IF_AVAILABLE: true
      if 'mkl' not in variant:
        USE_BLAS: blas
        USE_MKLDNN: false
      if 'cuda' in variant:
        USE_NCCL: true
        MXNET_CUDA_ARCH: ${{ mxnet_cuda_arch | replace(',', ' ') | split | join(';') }}
        CMAKE_CUDA_ARCHITECTURES: false  # MXNet generates the architecture flags
  if 'mkl' in variant:
    env: {MKLROOT: "${{ mkl_root }}"}
  if 'cuda' in variant:
    cuda: {architectures: "${{ mxnet_cuda_arch }}"}
    env: {PATH: "${{ cuda_home }}/bin", CC: gcc, CXX: g++}

wheel:
  from: python
  env: {MXNET_LIBRARY_PATH: "${{ build_dir }}/libmxnet.so"}  # setup.py would look in ../build
  settings: {--build-option: --with-cython}

drop:
  - mxnet  # setup.py's second copy of the library
  - "**/*.a"
  - lib/cmake
  # These belong to the OpenMP and oneDNN packages.
  - lib/libgomp.so
  - lib/libiomp5.so
  - lib/libomp.so
  - include/omp*
  - include/dnnl*
  - include/mkldnn*
  - share/doc/dnnl

packages:
  ${{ variant }}:
    summary: MXNet with ${{ 'MKL' if 'mkl' in variant else 'CBLAS' }}${{ ' and CUDA' if 'cuda' in variant else '' }}
    files: "**"
    copy: {bin/im2rec: "${{ build_dir }}/im2rec"}  # always built: config.cmake enables OpenCV
    links:
      # Works with any Python version and prefix. The PKGBUILD hard-codes python3.9 and /usr.
      lib/python*/site-packages/mxnet/libmxnet.so: ../../../libmxnet.so
    licenses: LICENSE
    depends:
      - double-conversion
      - hdf5
      - libjpeg-turbo
      - python-numpy
      - python-requests
      - opencv
      - if 'mkl' in variant: [intel-mkl, onednn]
      - if 'mkl' not in variant: [cblas, lapack]
      - if 'cuda' in variant: [cuda, cudnn, nccl]
    optional_depends: {python-graphviz: drawing networks}
    if variant != name:
      provides: mxnet
      conflicts: mxnet
