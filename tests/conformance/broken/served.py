"""Storage on a small HTTP server, which each rule gets anew as its scratch area."""

import contextlib
import http.client
import http.server
import threading

import attrs

import xferkit
from tests.conformance.broken import breaks


@attrs.frozen(kw_only=True)
class Options:
    url: str = xferkit.option("", help="The server.")


class Handler(http.server.BaseHTTPRequestHandler):
    def serve(self):
        records = self.server.records
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT":
            records[self.path] = body
        elif self.command == "DELETE":
            records.pop(self.path, None)
        self.send_response(404 if self.command == "GET" and self.path not in records else 200)
        self.end_headers()
        self.wfile.write(records.get(self.path, b""))

    do_GET = do_PUT = do_DELETE = serve


@contextlib.contextmanager
def scratch(options, label):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.records = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield {"url": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


@breaks("storage.late-requests", "request 1 of a write came late, and undid a later write")
class PutsWithNoCondition:
    """It is sound but for that."""

    def __init__(self, options):
        self.address = options.url.removeprefix("http://")

    def ask(self, method, name, body=None):
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request(method, f"/{name}", body)
            reply = connection.getresponse()
            if reply.status not in (200, 404):
                raise xferkit.TransferError(f"it answers {reply.status}")
            return reply.read() or None

    def contains(self, names):
        return [bool(self.ask("GET", name)) for name in names]

    def read(self, names, slots):
        records = [self.ask("GET", name) for name in names]
        for record, slot in zip(records, slots, strict=True):
            if record and len(record) <= slot.nbytes:
                slot.view[: len(record)] = record
        return [record and len(record) for record in records]

    def write(self, names, slots):
        for name, slot in zip(names, slots, strict=True):
            self.ask("PUT", name, bytes(slot.view))
        return [None] * len(names)

    def delete(self, names):
        return [self.ask("DELETE", name) for name in names]

    def close(self):
        pass


@breaks("storage.refusals", r"answered HTTP 400, contains\(\) hid a failure as a miss")
class TakesEveryErrorFor404(PutsWithNoCondition):
    def ask(self, *request):
        with contextlib.suppress(xferkit.TransferError):
            return super().ask(*request)


@breaks("storage.outage", r"connections cut .*, read\(\) hid a failure as a miss")
class MissesWhileCutOff(PutsWithNoCondition):
    def read(self, names, slots):
        try:
            return super().read(names, slots)
        except OSError:
            return [None] * len(names)


@breaks("storage.touch", "never reached the back end", slow=True, offers=(xferkit.Touching,))
class KeepsUsesToItself(PutsWithNoCondition):
    def touch(self, names):
        pass
