name: onnxruntime
version: ${{ tag[1:] if tag[:1] == 'v' else tag }}
summary: ONNX Runtime's C and C++ library
license: MIT
homepage: https://onnxruntime.ai

options:
  origin: {default: debian, choices: [debian, upstream], help: Fetch from Debian's source archives or GitHub}
  tag: {default: v1.21.0, help: The release tag, requires: "origin == 'upstream' or tag == 'v1.21.0'"}
  cuda: {default: true, help: Build the CUDA provider}
  cuda_arch: {default: native, help: "CUDA architectures, such as 80,90. Without a GPU, native means 90"}
  contrib_ops: {default: true, help: Build the com.microsoft operators}
  attention: {default: false, help: "Build the flash, lean and memory-efficient attention kernels"}
  tensorrt:
    default: false
    help: ONNX Runtime's TensorRT provider
    requires: cuda and contrib_ops
    builds: onnxruntime-tensorrt
  tensorrt_home: {default: /usr, help: The installation prefix of TensorRT 10}
  onednn: {default: false, help: Build the oneDNN provider, requires: "arch == 'x86_64'"}
  nccl: {default: false, help: Build the NCCL operators, requires: cuda}
  mpi: {default: false, help: Link against Open MPI}
  training: {default: false, help: Build the training operators and API}
  unit_tests: {default: false, help: Build the unit tests in the build directory}
  precompile: {default: true, help: Precompile the headers that nearly every CPU operator includes}
  unity: {default: "${{ arch == 'x86_64' }}", help: Compile sources in groups}
  python_version: {default: 3.11, help: The wheel's Python version}

sources:
  - if origin == 'upstream':
      - git: https://github.com/microsoft/onnxruntime
        tag: ${{ tag }}
  - if origin == 'debian':
      - debian: onnxruntime_${{ version }}+dfsg.orig.tar.xz
        sha256: 32df1f82bd6b07b18372c0f387133214905cbde7a586b3ad83f0ed0075f80273

      # FetchContent dependencies, each in a directory of its name. Pinned in the lockfile.
      - {into: deps/abseil_cpp, debian: abseil_20240722.0.orig.tar.gz}
      - {into: deps/date, debian: howardhinnant-date_3.0.3+ds.orig.tar.xz}
      - {into: deps/dlpack, debian: dlpack_1.0.orig.tar.gz}
      - {into: deps/flatbuffers, debian: flatbuffers_23.5.26+dfsg.orig.tar.xz, exclude: tests}
      - {into: deps/gsl, debian: ms-gsl_4.0.0.orig.tar.gz}
      - {into: deps/nlohmann_json, debian: nlohmann-json3_3.11.3.orig.tar.gz, exclude: [docs, tests]}
      - {into: deps/onnx, debian: onnx_1.17.0.orig.tar.gz, exclude: onnx/backend/test/data}
      - {into: deps/protobuf, debian: protobuf_3.21.12.orig.tar.gz}
      - {into: deps/pybind11_project, debian: pybind11_2.13.6.orig.tar.gz}
      - {into: deps/pytorch_cpuinfo, debian: cpuinfo_0.0~git20250327.39ea79a.orig.tar.xz}
      - {into: deps/re2, debian: re2_20240702.orig.tar.gz}
      - {into: deps/safeint, debian: safeint_3.0.28a+dfsg.orig.tar.xz}
      - if cuda:
          - {into: deps/cutlass, pypi: nvidia-cutlass==3.5.1.0, from: cutlass_library/source}
          - into: deps/cudnn_frontend
            debian: nvidia-cudnn-frontend_1.8.0+ds.orig.tar.xz
            component: contrib
      - if training or unit_tests:
          - {into: deps/cxxopts, debian: cxxopts_3.2.1.orig.tar.gz}
      - if unit_tests:
          - {into: deps/googletest, debian: googletest_1.16.0.orig.tar.gz}

  # Intel's binaries are sources: adding them to the toolchain would rebuild every object.
  - if onednn:
      - into: deps/dnnl/include
        name: dnnl-headers
        pypi: onednn-devel-cpu-gomp==2023.1.0
        file: onednn_devel_cpu_gomp-2023.1.0-py2.py3-none-manylinux1_x86_64.whl
        from: onednn_devel_cpu_gomp-2023.1.0.data/data/include
      - into: deps/dnnl/lib
        name: dnnl-library
        pypi: onednn-cpu-gomp==2023.1.0
        file: onednn_cpu_gomp-2023.1.0-py2.py3-none-manylinux1_x86_64.whl
        from: onednn_cpu_gomp-2023.1.0.data/data/lib
        exclude: libdnnl.so.3.1

prepare:
  - if origin == 'upstream' or training:
      - fetch: cmake/deps.txt
        pattern: '^(?P<name>\w+);(?P<url>[^;]+);(?P<checksum>\w+)$'
        into: deps
        rename: {json: nlohmann_json, microsoft_gsl: gsl, pybind11: pybind11_project}
        exclude: onnx/backend/test/data
        take:
          - if training: tensorboard
          - if origin == 'upstream':
              [abseil_cpp, cxxopts, date, dlpack, eigen, flatbuffers, google_nsync, json, microsoft_gsl,
               mp11, onnx, protobuf, pybind11, pytorch_cpuinfo, re2, safeint, utf8_range]
          - if origin == 'upstream' and cuda: [cutlass, cudnn_frontend]
          - if origin == 'upstream' and unit_tests: googletest

  # CMake patches only the dependencies that it downloads. Some releases lack some patches.
  - {patch: "${{ src_dir }}/cmake/patches/onnx/onnx.patch", in: deps/onnx, optional: true}
  - {patch: "${{ src_dir }}/cmake/patches/protobuf/protobuf_cmake.patch", in: deps/protobuf, optional: true}
  - {patch: "${{ src_dir }}/cmake/patches/flatbuffers/flatbuffers.patch", in: deps/flatbuffers, optional: true, fuzz: 2}
  - {patch: "${{ src_dir }}/cmake/patches/gsl/1064.patch", in: deps/gsl, optional: true, name: gsl}

  - if origin == 'debian':
      # The toolchain provides the Eigen and Mp11 headers. No built target uses utf8_range.
      - name: eigen
        write: deps/eigen/CMakeLists.txt
        text: find_package(Eigen3 CONFIG REQUIRED GLOBAL)
      - name: mp11
        write: deps/mp11/CMakeLists.txt
        text: |
          find_path(MP11_INCLUDE_DIR boost/mp11.hpp REQUIRED)
          add_library(Boost::mp11 INTERFACE IMPORTED GLOBAL)
          target_include_directories(Boost::mp11 INTERFACE ${MP11_INCLUDE_DIR})
      - {name: utf8-range, write: deps/utf8_range/CMakeLists.txt, text: ""}
      - patch: no-example-models.patch

  - if tag == 'v1.21.0':
      - patch: no-provider-copy.patch
      - patch: name-missing-architecture.patch

  - if onednn:
      - patch: onednn-from-the-tree.patch

toolchain:
  conda:
    - gxx_linux-${{ arch | replace('x86_64', '64') }}=12
    - sysroot_linux-${{ arch | replace('x86_64', '64') }}=2.28  # the oldest glibc that the packages run on
    - cmake=3.31
    - mold
    - if tag == 'v1.21.0': libprotobuf=3.21.12  # for its protoc, which must match the source's version
    - if origin == 'debian': [eigen=5.0.1, libboost-headers]
    - zlib
    - python=${{ python_version }}
    - numpy
    - packaging
    - setuptools
    - wheel
    - if cuda:
        [cuda-version=12.6, cuda-nvcc, cuda-cudart-dev, cuda-cuobjdump, cuda-nvrtc-dev, cudnn=9,
         libcublas-dev, libcufft-dev, libcurand-dev, libcusparse-dev]
    - if nccl: nccl
    - if mpi: openmpi
  if cuda:
    tools: [cuobjdump]
  if tensorrt:
    checks:
      Install TensorRT 10, and set tensorrt_home to its directory:
        find ${{ tensorrt_home | quote }}/include -maxdepth 2 -name NvInfer.h | grep .

resources: {disk: 8G, memory: 2G}

build:
  env:
    LDFLAGS: -Wl,-z,noexecstack  # glibc 2.41 refuses to load a module with an executable stack
  if cuda:
    cuda: {architectures: "${{ cuda_arch }}", without_gpu: 90}
  cmake:
    source: cmake
    fetch_content: deps
    args: [--compile-no-warning-as-error]
    if precompile:
      precompile:
        onnxruntime_providers: [core/framework/op_kernel.h]
        onnxruntime_optimizer: [core/graph/graph_utils.h, core/optimizer/graph_transformer.h]
    # check-unity is clean for these sources. The other options add or remove some.
    if unity and origin == 'debian' and contrib_ops and not (attention or training or nccl or mpi):
      unity:
        - onnx
        - onnxruntime_common
        - onnxruntime_framework
        - onnxruntime_graph
        - onnxruntime_optimizer
        - onnxruntime_providers
        - onnxruntime_pybind11_state
        - onnxruntime_session
        - if cuda: onnxruntime_providers_cuda
      unity_exclude:
        # Each of these takes a minute or more, so a group would gain little and rebuild slowly.
        - "**/binary_elementwise_ops_impl.cu"
        - "**/cudnn_flash_attention.cu"
        - "**/moe_gemm_kernels_*.cu"
        - "**/topk_impl_*.cu"
        # These conflict with a neighbor, or check-unity reports them.
        - deps/onnx/onnx/defs/controlflow/old.cc
        - deps/onnx/onnx/defs/generator/old.cc
        - deps/onnx/onnx/defs/nn/old.cc
        - deps/onnx/onnx/defs/schema.cc
        - deps/onnx/onnx/defs/tensor/old.cc
        - deps/onnx/onnx/defs/tensor_proto_util.cc
        - onnxruntime/contrib_ops/cpu/cpu_contrib_kernels.cc
        - onnxruntime/contrib_ops/cuda/bert/decoder_masked_self_attention.cc
        - onnxruntime/contrib_ops/cuda/bert/fastertransformer_decoder_attention/decoder_masked_multihead_attention_32.cu
        - onnxruntime/contrib_ops/cuda/bert/fastertransformer_decoder_attention/decoder_masked_multihead_attention_64.cu
        - onnxruntime/contrib_ops/cuda/bert/packed_multihead_attention_impl.cu
        - onnxruntime/contrib_ops/cuda/bert/relative_attn_bias_impl.cu
        - onnxruntime/contrib_ops/cuda/bert/tensorrt_fused_multihead_attention/mha_runner.cu
        - onnxruntime/contrib_ops/cuda/cuda_contrib_kernels.cc
        - onnxruntime/contrib_ops/cuda/fused_conv.cc
        - onnxruntime/contrib_ops/cuda/math/bias_dropout_impl.cu
        - onnxruntime/contrib_ops/cuda/math/bias_gelu_impl.cu
        - onnxruntime/contrib_ops/cuda/math/bias_softmax_impl.cu
        - onnxruntime/contrib_ops/cuda/math/complex_mul_impl.cu
        - onnxruntime/contrib_ops/cuda/math/fft_ops_impl.cu
        - onnxruntime/contrib_ops/cuda/moe/ft_moe/moe_kernel.cu
        - onnxruntime/contrib_ops/cuda/quantization/qordered_ops/qordered_qdq.cc
        - onnxruntime/core/graph/contrib_ops/internal_nhwc_onnx_schemas.cc
        - onnxruntime/core/graph/contrib_ops/range_schema_defs.cc
        - onnxruntime/core/optimizer/conv_add_act_fusion.cc
        - onnxruntime/core/optimizer/gelu_approximation.cc
        - onnxruntime/core/optimizer/gelu_fusion.cc
        - onnxruntime/core/optimizer/skip_layer_norm_fusion.cc
        - onnxruntime/core/providers/cpu/cpu_execution_provider.cc
        - onnxruntime/core/providers/cpu/math/cumsum.cc
        - onnxruntime/core/providers/cpu/quantization/quantize_linear_matmul.cc
        - onnxruntime/core/providers/cpu/tensor/isinf.cc
        - onnxruntime/core/providers/cuda/fpgeneric.cu
        - onnxruntime/core/providers/cuda/object_detection/non_max_suppression_impl.cu
        - onnxruntime/core/providers/cuda/reduction/reduction_functions.cu
        - onnxruntime/core/providers/cuda/tensor/split_impl.cu
        - onnxruntime/core/providers/cuda/tensor/transpose_impl.cu
        - onnxruntime/core/providers/cuda/triton_kernel.cu
        - onnxruntime/core/session/onnxruntime_c_api.cc
        - onnxruntime/core/session/provider_bridge_ort.cc
        - onnxruntime/python/onnxruntime_pybind_state.cc
      unity_constants: [mrg32k3aM]  # cuRAND's precomputed matrices
    defines:
      CMAKE_LINKER_TYPE: MOLD
      # GCC collects garbage less often, and generates the same code.
      CMAKE_CXX_FLAGS_RELEASE: -O3 -DNDEBUG --param=ggc-min-heapsize=1048576
      if tag == 'v1.21.0': {ONNX_CUSTOM_PROTOC_EXECUTABLE: "${{ toolchain_dir }}/bin/protoc"}
      FLATBUFFERS_BUILD_FLATC: false  # the schema's generated code is in the source
      Python_EXECUTABLE: ${{ python }}
      onnxruntime_BUILD_SHARED_LIB: true
      onnxruntime_BUILD_UNIT_TESTS: ${{ unit_tests }}
      onnxruntime_ENABLE_PYTHON: true
      onnxruntime_DISABLE_CONTRIB_OPS: ${{ not contrib_ops }}
      if onednn: {onnxruntime_USE_DNNL: true}
      if mpi: {onnxruntime_USE_MPI: true}
      if nccl: {onnxruntime_USE_NCCL: true}
      if training:
        onnxruntime_ENABLE_TRAINING: true
        onnxruntime_ENABLE_LAZY_TENSOR: false  # requires PyTorch
      if tensorrt:
        onnxruntime_USE_TENSORRT: true
        onnxruntime_USE_TENSORRT_BUILTIN_PARSER: true
        onnxruntime_TENSORRT_HOME: ${{ tensorrt_home }}
      if cuda:
        onnxruntime_USE_CUDA: true
        onnxruntime_CUDNN_HOME: ${{ toolchain_dir }}
        onnxruntime_USE_CUDA_NHWC_OPS: ${{ contrib_ops }}
        onnxruntime_USE_FLASH_ATTENTION: ${{ attention }}
        onnxruntime_USE_LEAN_ATTENTION: ${{ attention }}
        onnxruntime_USE_MEMORY_EFFICIENT_ATTENTION: ${{ attention }}
        CUDNN_FRONTEND_BUILD_TESTS: false

wheel:
  copy:
    onnxruntime: ${{ build_dir }}/onnxruntime
    if cuda:
      onnxruntime/capi/libonnxruntime_providers_cuda.so: ${{ build_dir }}/libonnxruntime_providers_cuda.so

drop:
  # The wheel is self-contained. The Python package uses the other packages' libraries.
  - lib/python*/site-packages/onnxruntime/capi/libonnxruntime*
  - lib/python*/site-packages/onnxruntime/capi/libdnnl*

packages:
  if tensorrt:
    onnxruntime-tensorrt:
      summary: ONNX Runtime's TensorRT provider
      files: [lib/libonnxruntime_providers_tensorrt.so]
      links: {share/licenses/onnxruntime-tensorrt: onnxruntime}
      depends: [onnxruntime-cuda, tensorrt]

  if cuda:
    onnxruntime-cuda:
      summary: ONNX Runtime's CUDA provider
      files: [lib/libonnxruntime_providers_cuda.so, include/onnxruntime/core/providers/cuda]
      links: {share/licenses/onnxruntime-cuda: onnxruntime}
      depends: [onnxruntime]
      optional_depends: {cuda: unless you supply it yourself, cudnn: likewise}
      test: {files: device-code.sh, run: bash device-code.sh}

  python-onnxruntime:
    summary: ONNX Runtime's Python module, and its wheel
    files: [lib/python*]
    links:
      share/licenses/python-onnxruntime: onnxruntime
      # The module loads providers from its own directory.
      lib/python*/site-packages/onnxruntime/capi/libonnxruntime_providers_shared.so:
        ../../../../libonnxruntime_providers_shared.so
      if cuda:
        lib/python*/site-packages/onnxruntime/capi/libonnxruntime_providers_cuda.so:
          ../../../../libonnxruntime_providers_cuda.so
      if tensorrt:
        lib/python*/site-packages/onnxruntime/capi/libonnxruntime_providers_tensorrt.so:
          ../../../../libonnxruntime_providers_tensorrt.so
      if onednn:
        lib/python*/site-packages/onnxruntime/capi/libonnxruntime_providers_dnnl.so:
          ../../../../libonnxruntime_providers_dnnl.so
    depends:
      - onnxruntime
      - python-numpy
      - python>=${{ python_version }}
      - python<3.${{ python_version[2:] | int + 1 }}
    test:
      files: run_model.py
      venv: true
      run:
        - python run_model.py --cuda=${{ cuda }} --contrib-ops=${{ contrib_ops }}
        - if onednn: python run_model.py --cuda=${{ cuda }} --provider=Dnnl

  onnxruntime:
    files: ["**"]
    licenses: [LICENSE, ThirdPartyNotices.txt]
    depends:
      - if onednn: onednn
      - if mpi: openmpi
    needs: libdnnl.so.*
    test:
      files: link.c
      run:
        - $CC link.c -I"$PREFIX/include/onnxruntime" -L"$PREFIX/lib" -lonnxruntime -o link
          -Wl,-rpath-link,"$TOOLCHAIN_DIR/lib"
        - test "$(./link)" = ${{ version }}

distribution_names:
  deb: {python: python3, python-numpy: python3-numpy, onednn: libdnnl3, openmpi: libopenmpi3,
        cuda: cuda-libraries-12-6, cudnn: libcudnn9-cuda-12}
  rpm: {python: python(abi), python-numpy: python3-numpy,
        cuda: cuda-libraries-12-6, cudnn: libcudnn9-cuda-12}
