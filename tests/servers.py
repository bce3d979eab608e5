"""Real cache and compile servers, on loopback."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from harness import wait_until

NGINX_CONFIG = """\
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{}}
http {{
    access_log access.log; client_max_body_size 0;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{ listen 127.0.0.1:{port}; root files; dav_methods PUT; create_full_put_path on; }}
}}
"""


def require_program(name):
    """Return the path of the program `name`, or skip the test if it is not installed."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return path or pytest.skip(f"{name} is not installed")


class Server:
    def __init__(self, directory):
        self.directory = directory
        (directory / "files").mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.process = subprocess.Popen(
            self.prepare_command(),
            cwd=directory,
            start_new_session=True,
            stderr=self.log_path.open("ab"),
        )
        wait_until(self.is_listening)

    @property
    def log_path(self):
        return self.directory / "access.log"

    def is_listening(self):
        assert self.process.poll() is None, self.log_path.read_text()
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Nginx(Server):
    def prepare_command(self):
        (self.directory / "nginx.conf").write_text(NGINX_CONFIG.format(port=self.port))
        return [
            require_program("nginx"),
            "-p",
            f"{self.directory}/",
            "-c",
            "nginx.conf",
            "-e",
            "error.log",
        ]

    @property
    def url(self):
        return f"http://{self.address}/cache"

    def list_stored_files(self, pattern="*"):
        return sorted(path for path in (self.directory / "files").rglob(pattern) if path.is_file())


class Distccd(Server):
    def prepare_command(self):
        allowlist_path = self.directory / "compilers"
        allowlist_path.write_text(f"{shutil.which('cc')}\n")
        options = ["--daemon", "--no-detach", "--log-stderr", "--log-level=info", "--jobs=2"]
        options += ["--listen=127.0.0.1", "--allow=127.0.0.1/32", f"--port={self.port}"]
        # When started as root, distccd switches to a user without access to pytest's directories,
        # so pass the allowlist as a file descriptor.
        script = 'exec 5<"$0"; DISTCC_CMDLIST=/dev/fd/5 TMPDIR=/tmp exec "$@"'
        return ["sh", "-c", script, allowlist_path, require_program("distccd"), *options]

    def count_compiled_jobs(self):
        return self.log_path.read_text().count("COMPILE_OK")
