"""A minimal gRPC cache for Bazel, on loopback. It accepts uploads, and never has a result."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

# ServerCapabilities: SHA-256 digests, an action cache that accepts updates, and API version 2.
_CAPABILITIES = bytes.fromhex("0a07 0a0101 12020801  22020802 2a020802")


class _Handler(grpc.GenericRpcHandler):
    def __init__(self):
        self.methods = []

    def service(self, details):
        self.methods.append(method := details.method.rpartition("/")[2])

        def respond(_request, context):
            if method == "GetActionResult":
                context.abort(grpc.StatusCode.NOT_FOUND, "")
            # An empty reply to FindMissingBlobs says that the server has every file.
            return _CAPABILITIES if method == "GetCapabilities" else b""

        return grpc.unary_unary_rpc_method_handler(respond)


@contextmanager
def serve_cache():
    """Yield the server's URL, and the list of the methods that have been called."""
    handler = _Handler()
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}", handler.methods
    finally:
        server.stop(None)
