"""Compare a unity build of ONNX Runtime with a per-file build, and with the official wheel.

The builds must export the same symbols and register the same kernels. The wheel must pass each of
ONNX's operator tests that the official one passes. pip installs both wheels, and onnx.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_OFFICIAL_WHEEL, _TEST_SUITE = "onnxruntime==1.21.0", "onnx==1.17.0"
_LIBRARIES = (
    *("libonnxruntime.so", "libonnxruntime_providers_cuda.so"),
    *("libonnxruntime_providers_shared.so", "onnxruntime_pybind11_state.so"),
)
_LIST_PASSED_TESTS = """
import json, os, unittest, onnx.backend.test, onnxruntime, onnxruntime.backend
onnxruntime.set_default_logger_severity(4)
# The backend of a CUDA build would skip the CPU tests.
onnxruntime.backend.backend.get_device = lambda: "CPU"
os.environ["ORT_ONNX_BACKEND_EXCLUDE_PROVIDERS"] = "CUDAExecutionProvider"
case = onnx.backend.test.BackendTest(onnxruntime.backend).test_cases["OnnxBackendNodeModelTest"]
passed = []
for test in unittest.defaultTestLoader.loadTestsFromTestCase(case):
    if test.id().endswith("_cpu"):
        test.run(result := unittest.TestResult())
        passed += [test.id()] * (result.wasSuccessful() and not result.skipped)
print(json.dumps(passed))
"""


def run_script(python: str | Path, script: str, cwd: Path) -> Any:
    output = subprocess.check_output([python, "-c", script], cwd=cwd)
    return json.loads(output.splitlines()[-1])


def list_exports(path: Path) -> set[str]:
    lines = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True).splitlines()
    # Linkers differ in whether they list the names of symbol versions, as absolute symbols.
    return {line.split()[2] for line in lines if line.split()[1] != "A"}


def list_kernels(path: Path) -> set[str]:
    """Return the functions that each register one kernel. The linker removes unregistered ones."""
    lines = subprocess.check_output(["nm", "--defined-only", path], text=True).splitlines()
    return {x.split()[2] for x in lines if "21BuildKernelCreateInfo" in x and x.endswith("InfoEv")}


def compare_sets(
    title: str, expected: set[str], actual: set[str], *, is_exact: bool = True
) -> bool:
    different = expected ^ actual if is_exact else expected - actual
    print(f"{title}: {len(expected)} and {len(actual)}; different: {sorted(different)[:20]}")
    return bool(expected) and not different


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "builds", type=Path, nargs=2, help="the per-file and unity build directories"
    )
    parser.add_argument("wheel", type=Path, help="of the unity build")
    arguments = parser.parse_args()
    builds = [path.resolve() for path in arguments.builds]
    results = [
        compare_sets(f"exports of {name}", *(list_exports(path / name) for path in builds))
        for name in _LIBRARIES
    ]
    results += [
        compare_sets(f"kernels of {name}", *(list_kernels(path / name) for path in builds))
        for name in _LIBRARIES
        if "shared" not in name
    ]
    with tempfile.TemporaryDirectory() as name:
        directory, passed = Path(name), []
        subprocess.check_call([sys.executable, "-m", "venv", directory])
        python = directory / "bin/python"
        for wheel in (_OFFICIAL_WHEEL, arguments.wheel):
            pip = [str(python), "-m", "pip", "--quiet"]
            subprocess.check_call([*pip, "uninstall", "--yes", "onnxruntime"])
            subprocess.check_call([*pip, "install", "--no-compile", wheel, _TEST_SUITE])
            passed.append(set(run_script(python, _LIST_PASSED_TESTS, directory)))
        results.append(compare_sets("operator tests passed", *passed, is_exact=False))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
