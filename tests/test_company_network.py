"""pip's settings, private certificate authorities, rate limits and Debian's mirrors."""

import base64
import gzip
import json
import ssl
import subprocess

import pytest

from harness import compute_sha256
from servers import require_program
from test_fetch import ARCHIVE
from test_toolchain import write_channel

AUTHORIZATION = f"Basic {base64.b64encode(b'user:p@ssword').decode()}"


@pytest.fixture
def pip_project(project):
    """Return `project` with a PyPI source, and none of this machine's network settings."""
    for name in list(project.env):
        if name.startswith(("PIP_", "SSL_")) or name.endswith("_CA_BUNDLE"):
            del project.env[name]
    project.env["PIP_CONFIG_FILE"] = "/dev/null"
    project.update_recipe(sources="- pypi: demo==1.10")
    return project


def publish_index(server, digest=None):
    file = {
        "url": f"{server.url}/files/demo-1.10.tar.gz",
        "hashes": {"sha256": digest or compute_sha256(ARCHIVE)},
    }
    server.files["/simple/demo/"] = json.dumps({"files": [file]}).encode()
    server.files["/files/demo-1.10.tar.gz"] = ARCHIVE
    server.headers["/simple/demo/"] = {"Content-Type": "application/vnd.pypi.simple.v1+json"}


def check_fetch(project, name, **variables):
    """Assert that a clone of `project` with an empty cache and `variables` gets its source."""
    clone = project.clone_project(name)
    clone.env = project.env | variables | {"MLBUILD_CACHE": clone.env["MLBUILD_CACHE"]}
    clone.check_doit("source:demo")
    assert (clone.src / "README").read_text() == "demo\n"


def test_index_credentials_serve_its_links_and_stay_out_of_messages(pip_project, server):
    publish_index(server, digest="0" * 64)
    pip_project.env["PIP_INDEX_URL"] = f"{server.url.replace('//', '//user:p%40ssword@')}/simple"
    output = pip_project.run_expecting_failure("fetch:demo")
    assert ("wrong checksum" in output, "ssword" in output) == (True, False)
    publish_index(server)
    check_fetch(pip_project, "clone")
    assert {headers["Authorization"] for _, headers in server.requests} == {AUTHORIZATION}


def test_find_links_no_index_and_proxy_are_honored(pip_project, server):
    directory = pip_project.write_file("../wheelhouse/demo-1.10.tar.gz", ARCHIVE).parent
    pip_project.write_file("../wheelhouse/another-1.10.tar.gz", "another project")
    pip_project.env["PIP_INDEX_URL"] = "http://127.0.0.2:9/simple"
    check_fetch(pip_project, "links", PIP_NO_INDEX="1", PIP_FIND_LINKS=str(directory.resolve()))
    server.files["http://127.0.0.2:9/simple/demo/"] = b'<a href="demo-1.10.tar.gz">x</a>'
    server.files["http://127.0.0.2:9/simple/demo/demo-1.10.tar.gz"] = ARCHIVE
    check_fetch(pip_project, "proxy", PIP_PROXY=server.url)


def test_private_authority_is_trusted_only_when_configured(pip_project, server, tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), tmp_path / "key.pem"
    command = [require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    server.ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.ssl_context.load_cert_chain(certificate, key)
    server.url = server.url.replace("http:", "https:")
    publish_index(server)
    pip_project.env["PIP_INDEX_URL"] = f"{server.url}/simple"
    assert "set SSL_CERT_FILE or pip's 'cert'" in pip_project.run_expecting_failure("fetch:demo")
    check_fetch(pip_project, "host", PIP_TRUSTED_HOST="127.0.0.1")
    check_fetch(pip_project, "index", PIP_CERT=certificate)
    pip_project.update_recipe(sources=f"- url: {server.url}/files/demo-1.10.tar.gz")
    check_fetch(pip_project, "pip", PIP_CERT=certificate)
    check_fetch(pip_project, "system", SSL_CERT_FILE=certificate)

    write_channel(channel := tmp_path / "channel", [])
    server.files |= {f"/{p.relative_to(channel)}": p.read_bytes() for p in channel.glob("*/*")}
    pip_project.update_recipe(toolchain="conda: [ninja]")
    pip_project.env["PIP_CERT"] = certificate
    pip_project.check_doit("toolchain:demo", f"conda_channel={server.url}")


def test_retry_after_is_waited_out_unless_it_exceeds_the_limit(project, server):
    server.files["/demo.tgz"] = ARCHIVE
    project.update_recipe(sources=f"- url: {server.url}/demo.tgz")
    server.faults[:] = [{"status": 503, "Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}]
    assert "the limit for waiting is 10 min" in project.run_expecting_failure("fetch:demo")
    server.faults[:] = [{"status": 429, "Retry-After": 1}]
    server.request_times.clear()
    project.check_doit("fetch:demo")
    assert server.request_times[1] - server.request_times[0] >= 1


def test_extra_debian_mirrors_serve_a_file_that_has_left_the_pool(project, server):
    server.files["/archive/pool/main/d/demo/demo_1.orig.tar.gz"] = ARCHIVE
    project.update_recipe(sources="- debian: demo_1.orig.tar.gz")
    mirror = f"debian_mirror={server.url}/debian"
    assert "debian_extra_mirrors" in project.run_expecting_failure("fetch:demo", mirror)
    project.check_doit(
        "source:demo", mirror, f"debian_extra_mirrors={server.url}/x,{server.url}/archive"
    )
    assert (project.src / "README").exists()


def test_token_in_index_url_is_sent_and_malformed_password_is_hidden(pip_project, server):
    publish_index(server)
    check_fetch(
        pip_project, "token", PIP_INDEX_URL=f"{server.url.replace('//', '//TOKEN@')}/simple"
    )
    assert {headers["Authorization"] for _, headers in server.requests} == {"Basic VE9LRU46"}
    pip_project.update_recipe(
        sources=f"- url: {server.url.replace('//', '//user:a/SECRET@')}/x.tgz"
    )
    output = pip_project.run_expecting_failure("fetch:demo")
    assert ("percent-encode" in output, "SECRET" in output) == (True, False)


def test_content_encoding_is_decoded_unless_it_is_the_files_own_compression(project, server):
    server.files = {
        "/own.tgz": ARCHIVE,
        "/twice.tgz": gzip.compress(ARCHIVE),
        "/x": gzip.compress(b"x"),
    }
    server.headers = {path: {"Content-Encoding": "gzip"} for path in server.files}
    sources = (f"- {{url: '{server.url}{path}', unpack: false}}\n" for path in server.files)
    project.update_recipe(sources="".join(sources))
    project.check_doit("source:demo")
    contents = {path.name: path.read_bytes() for path in project.src.iterdir()}
    assert contents == {"own.tgz": ARCHIVE, "twice.tgz": ARCHIVE, "x": b"x"}
