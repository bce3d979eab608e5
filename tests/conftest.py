import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import real_bazel
import servers
from harness import Project


@pytest.fixture
def project(tmp_path):
    """Return a project with a CMake recipe for the default upstream files."""
    project = Project(tmp_path / "project", tmp_path / "cache")
    project.publish_release()
    return project


@pytest.fixture
def built(project):
    """Return the project after one successful build."""
    project.run_build()
    return project


class FaultInjectionHandler(BaseHTTPRequestHandler):
    def setup(self):
        if self.server.ssl_context:
            self.request = self.server.ssl_context.wrap_socket(self.request, server_side=True)
        super().setup()

    def do_HEAD(self):
        self.send_error(404)

    def do_GET(self):
        server = self.server
        path = self.path.partition("?")[0]
        server.requests.append((path, dict(self.headers)))
        fault = server.faults.pop(0) if server.faults else None
        server.request_times.append(time.monotonic())
        if isinstance(fault, dict):
            self.send_response(fault.pop("status", 200))
            for name, value in fault.items():
                self.send_header(name, str(value))
            self.end_headers()
            return
        if isinstance(fault, int) or path not in server.files:
            self.send_error(fault or 404)
            return
        content = server.files[path]
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(content) - offset))
        for name, value in server.headers.get(path, {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[offset : len(content) // 2 if fault else None])
        if fault == "stall":
            server.resume_event.wait(60)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Yield an HTTP server on loopback that serves `files` and logs `requests`.

    Each request consumes one item of `faults`: an HTTP error status, a dict of headers and their
    "status" (send no body), "truncate" (send half of the body), or "stall" (send half of the body,
    then block until `resume_event` is set).
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectionHandler) as server:
        server.files, server.requests, server.faults, server.supports_ranges = {}, [], [], True
        server.request_times, server.headers, server.ssl_context = [], {}, None
        server.resume_event = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.resume_event.set()
        server.shutdown()


@pytest.fixture
def bazel(project, tmp_path):
    """Add a real Bazel to the project's PATH, and return the path of its invocation log."""
    if not real_bazel.find_prefix():
        pytest.skip("Bazel is not installed; run: python tests/real_bazel.py")
    real_bazel.write_launcher(tmp_path / "bazel", tmp_path / "bazel-calls")
    project.env["PATH"] = f"{tmp_path / 'bazel'}:{project.env['PATH']}"
    project.writable_paths.append(tmp_path / "bazel-calls")
    return tmp_path / "bazel-calls"


@pytest.fixture
def nginx(tmp_path):
    server = servers.Nginx(tmp_path / "nginx")
    yield server
    server.stop()


@pytest.fixture
def distccd(tmp_path):
    server = servers.Distccd(tmp_path / "distccd")
    yield server
    server.stop()
