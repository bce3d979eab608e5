name: lightgbm
version: 4.7.0
summary: LightGBM's library, program and Python module
license: MIT
homepage: https://lightgbm.readthedocs.io

options:
  cuda_arch: {default: native, help: "CUDA architectures, as in 80,90. With no GPU, native means 90"}

variants: {lightgbm: {}, lightgbm-cuda: {}}

sources:
  - pypi: lightgbm==${{ version }}
    sha256: f8e20f682c9aabd000bcf4a7ed8aa6f473c1adfecccae34ec24e823d156f4af0

prepare:
  # Upstream links into its source folder.
  - name: link-in-build-folder
    sed: /^set(\(EXECUTABLE\|LIBRARY\)_OUTPUT_PATH/d
    files: CMakeLists.txt

toolchain:
  conda:
    - gxx_linux-${{ arch | replace('x86_64', '64') }}=12
    - sysroot_linux-${{ arch | replace('x86_64', '64') }}=2.28
    - cmake=3.31
    - python=3.11
    - scikit-build-core
    - narwhals
    - scipy
    - if variant == 'lightgbm-cuda':
        [cuda-version=12.6, cuda-nvcc, cuda-cudart-dev, cuda-cuobjdump, nccl]
  if variant == 'lightgbm-cuda':
    tools: cuobjdump

build:
  if variant == 'lightgbm-cuda':
    cuda: {architectures: "${{ cuda_arch }}", without_gpu: 90}
  cmake:
    defines:
      if variant == 'lightgbm-cuda':
        USE_CUDA: true
        BUILD_WITH_SHARED_NCCL: true  # conda-forge has no static one

wheel:
  # The back end packs the library that is already built.
  settings: {wheel.cmake: false, wheel.platlib: true}
  copy:
    lightgbm/lib/lib_lightgbm.so: ${{ build_dir }}/lib_lightgbm.so

packages:
  ${{ variant }}:
    files: "**"
    links:
      lib/python*/site-packages/lightgbm/lib/lib_lightgbm.so: ../../../../lib_lightgbm.so
    licenses: LICENSE
    depends: [python-narwhals, python-numpy, python-scipy]
    test:
      files: train.py
      run:
        # No venv: if $PYTHON is in one, a nested venv cannot import its NumPy and SciPy.
        - '"$PYTHON" -m zipfile --extract "$WHEEL" site-packages'
        - export PYTHONPATH=$PWD/site-packages
        - '"$PYTHON" train.py cpu'
        - if variant == 'lightgbm-cuda':
            - images=$(cuobjdump --list-elf --list-ptx "$PREFIX/lib/lib_lightgbm.so")
            - for number in $CUDA_ARCHITECTURES; do grep -m1 "sm_${number%-*}\." <<<"$images"; done
            - if nvidia-smi --list-gpus; then "$PYTHON" train.py cuda; fi
    if variant == 'lightgbm-cuda':
      summary: LightGBM with its CUDA back end
      optional_depends: {cuda: unless you supply it yourself}
      provides: lightgbm
      conflicts: lightgbm

distribution_names:
  deb: &python3 {python-narwhals: python3-narwhals, python-numpy: python3-numpy,
                 python-scipy: python3-scipy, cuda: cuda-libraries-12-6}
  rpm: *python3
