"""Run doit in forks of one interpreter, because imports take most of a short run."""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
import threading

_TIMEOUT_SECONDS = 300
_servers = threading.local()


def can_fork(env):
    """Return False if `env` changes how an interpreter starts."""
    names = {name for name in (*env, *os.environ) if name.startswith(("PYTHON", "LC_", "LANG"))}
    return all(env.get(name) == os.environ.get(name) for name in names)


def run_doit(arguments, cwd, env):
    """Return the exit code and the combined output of `doit *arguments`."""
    if not hasattr(_servers, "process"):
        _servers.process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        atexit.register(_servers.process.communicate)
    os.umask(umask := os.umask(0))
    with tempfile.NamedTemporaryFile("r") as output:
        request = json.dumps([arguments, cwd, env, umask, output.name], default=os.fspath)
        print(request, file=_servers.process.stdin, flush=True)
        return int(_servers.process.stdout.readline()), output.read()


def serve_requests():
    import doit.__main__

    import doit_mlbuild
    from doit_mlbuild.execution import process, watchdog

    for module in pkgutil.walk_packages(doit_mlbuild.__path__, "doit_mlbuild."):
        if ".formats." not in module.name:
            importlib.import_module(module.name)
    for name in ("elftools.elf.elffile", "sqlite3", "dbm.dumb", "platformdirs", "psutil"):
        importlib.import_module(name)
    # dodo.py must import these again, after doit has parsed its arguments.
    for name in list(sys.modules):
        if re.fullmatch(r"doit_mlbuild(\.frontend(\.plugin.*)?)?", name):
            del sys.modules[name]
    gc.freeze()
    for line in sys.stdin:
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            continue
        arguments, cwd, env, umask, output_path = json.loads(line)
        os.setsid()
        os.chdir(cwd)
        os.umask(umask)
        os.environ.clear()
        os.environ.update(env)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(output_path, os.O_WRONLY | os.O_APPEND), 1)
        os.dup2(1, 2)
        process.RUN_TOKEN = watchdog.RUN_TOKEN = os.urandom(12).hex()
        sys.argv = ["doit", *arguments]
        sys.dont_write_bytecode = True  # a test may rewrite dodo.py twice within one second
        signal.alarm(_TIMEOUT_SECONDS)
        doit.__main__.main()


if __name__ == "__main__":
    serve_requests()
