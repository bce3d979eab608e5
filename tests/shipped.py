"""Run a shipped recipe on a stand-in: a minimal project with the upstream directory layout."""

import shlex
import shutil
import tarfile

import zstandard

from harness import REPOSITORY_ROOT, Project


class ShippedProject(Project):
    """A project with `recipe` and its patches, without the lockfile that pins the real sources."""

    def __init__(self, directory, recipe):
        super().__init__(directory / "project", directory / "cache")
        self.origins = directory / "origins"
        self.tools = directory / "tools"
        self.tools.mkdir(exist_ok=True)
        self.env["PATH"] = f"{self.tools}:{self.env['PATH']}"
        text = (REPOSITORY_ROOT / f"configs/{recipe}.yaml").read_text()
        # The mock tools log their invocations.
        writable = f"\nbuild:\n  writable: [{self.tools}, {directory}/pinned-bazel/calls]\n"
        self.write_file(f"configs/{recipe}.yaml", text.replace("\nbuild:\n", writable))
        for name in (f"configs/{recipe}", f"patches/{recipe}"):
            if (REPOSITORY_ROOT / name).exists():
                shutil.copytree(REPOSITORY_ROOT / name, self.root / name)
        # Rewrite https://HOST/PATH to origins/HOST/PATH, and disable network access.
        settings = f'offline = true\nrewrite."https://" = "{self.origins.as_uri()}/"\n'
        self.write_file("pyproject.toml", f"[tool.mlbuild]\n{settings}")

    def get_origin_path(self, url):
        """Return the local path that `url` is rewritten to."""
        return self.origins / url.removeprefix("https://")

    def write_tool(self, name, script):
        """Write the shell script `script` as the program `name` in the first PATH directory."""
        return self.write_file(self.tools / name, f"#!/bin/sh\n{script}\n", executable=True)

    def record_invocations(self, name):
        """Wrap the program `name`, and return a function that lists each invocation's arguments."""
        program_path, log_path = (
            shutil.which(name, path=self.env["PATH"]),
            self.tools / f"{name}.calls",
        )
        log_command = f"""{{ printf '%s\\0' "$@"; echo; }} >>{shlex.quote(str(log_path))}"""
        self.write_tool(name, f'{log_command}\nexec {shlex.quote(program_path)} "$@"')
        return lambda: [line.split("\0") for line in log_path.read_text().split("\0\n")[:-1]]

    def list_members(self, package):
        """Return the sorted file paths in `package`, with symlinks as `path -> target`."""
        (path,) = self.root.glob(f"dist/{package}-[0-9]*.tar.zst")
        with zstandard.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            members = [member for member in tar if not member.isdir()]
        return sorted(m.name + (f" -> {m.linkname}" if m.issym() else "") for m in members)


def parse_defines(args):
    """Return the -D values in the CMake arguments `args`, keyed by name without the type suffix.

    Compiler launchers and the defines added for reproducibility are omitted.
    """
    reproducibility_defines = ("CMAKE_BUILD_RPATH_USE_ORIGIN", "CMAKE_PROJECT_INCLUDE_BEFORE")
    pairs = (arg[2:].partition("=") for arg in args if arg.startswith("-D"))
    return {
        name.partition(":")[0]: value
        for name, _, value in pairs
        if name not in reproducibility_defines and not name.endswith("_LAUNCHER")
    }
