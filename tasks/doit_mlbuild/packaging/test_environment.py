"""The virtual environment of a wheel's test. Its dependencies are installed once, and reused."""

import os
import sys
from collections.abc import Mapping
from email.parser import BytesHeaderParser
from pathlib import Path

from installer.sources import WheelFile

from doit_mlbuild.backends.steps import BackendStep
from doit_mlbuild.execution import process
from doit_mlbuild.packaging import wheel
from doit_mlbuild.support import files


def create_environment(
    step: BackendStep[None], wheel_path: Path, directory: Path, env: Mapping[str, str]
) -> None:
    """Create a venv in `directory`, with the wheel and a reference to its dependencies."""
    python = step.backend.toolchain.tools.python
    env = {name: value for name, value in env.items() if name != "PYTHONPATH"}
    # Offline, the toolchain's packages stand in for the dependencies.
    is_offline = step.config.settings.network.offline
    options = ["--without-pip", *["--system-site-packages"] * is_offline]
    process.run_command([python, "-m", "venv", *options, directory], env=env)
    (site_packages,) = directory.glob("lib/*/site-packages")
    wheel.install_wheel(wheel_path, directory, site_packages.parent.name)
    with WheelFile.open(wheel_path) as archive:
        metadata = BytesHeaderParser().parsebytes(archive.read_dist_info("METADATA").encode())
    if (requirements := metadata.get_all("Requires-Dist")) and not is_offline:
        target = _install_requirements(step, requirements, directory / "bin/python", env)
        hook = f"import site; site.addsitedir({str(target)!a})\n"
        (site_packages / "dependencies.pth").write_text(hook)
        for script in target.glob("bin/*"):
            if not os.path.lexists(link := directory / "bin" / script.name):
                link.symlink_to(script)


def _install_requirements(
    step: BackendStep[None], requirements: list[str], python: Path, env: Mapping[str, str]
) -> Path:
    target, record_path = step.get_state_path(".site"), step.get_state_path(".site.json")
    index = step.workspace.open_index(target, f"{step.file_stem}-site")
    key = [requirements, str(python), step.backend.toolchain.stamp_digest]
    # The digest includes the files, since a test may have changed them.
    if files.load_record(record_path, str) != files.digest_value([key, index.scan_tree()]):
        files.create_empty_directory(target)
        command = [
            sys.executable,
            "-m",
            "pip",
            f"--python={python}",
            "install",
            f"--target={target}",
        ]
        step.runner.run_command(
            [*command, "--quiet", "--", *requirements], target, env, trace=False
        )
        files.save_record(record_path, files.digest_value([key, index.scan_tree()]))
    return target
