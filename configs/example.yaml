# A framework in miniature: a C++ core, a CUDA provider that it loads, and a Python wheel.
name: example
version: 1.0
summary: A tiny inference library that builds in seconds
license: MIT

options:
  cuda: {default: false, help: The example's CUDA provider, builds: example-cuda}
  cuda_arch: {default: native, help: "CUDA architectures, as in 80,90. With no GPU, native means 90"}

sources:
  - path: configs/example/src

prepare:
  - patch: add-relu.patch
  - name: version
    replace: 0.0.0
    with: ${{ version }}
    files: [core/tinynn.cc, python/pyproject.toml]

if cuda:
  toolchain:
    conda:
      - gxx_linux-${{ arch | replace('x86_64', '64') }}=12
      - cuda-version=12.6
      - cuda-nvcc
      - cuda-cudart-dev
      - cuda-cuobjdump
    tools: [cuobjdump]

build:
  if cuda:
    cuda: {architectures: "${{ cuda_arch }}", without_gpu: 90}
  cmake:
    defines:
      TINYNN_CUDA: ${{ cuda }}

wheel:
  from: python
  copy:
    tinynn/libtinynn.so: ${{ build_dir }}/libtinynn.so

packages:
  if cuda:
    example-cuda:
      summary: The example's CUDA provider
      files: [lib/libtinynn_cuda.so]
      depends: [example]
      test: |
        images=$(cuobjdump --list-elf --list-ptx "$PREFIX/lib/libtinynn_cuda.so")
        for architecture in $CUDA_ARCHITECTURES; do grep "sm_${architecture%-*}\." <<<"$images"; done
        if nvidia-smi --list-gpus; then test "$(tinynn cuda 1 2)" = "5 0"; fi

  python-example:
    summary: The example's Python module, and its wheel
    files: [lib/python*]
    test: |
      "$PYTHON" -c 'import tinynn; assert tinynn.dense([[1, 2], [-3, 1]], [1, 2]) == [5, 0]'

  example:
    files: ["**"]
    test:
      - test "$(tinynn --version)" = ${{ version }}
      - test "$(tinynn cpu 1 2)" = "5 0"
