"""An S3 server on loopback, for what SeaweedFS cannot do: AWS's errors, and Express's sessions.

It follows AWS's API reference. It checks whose key signed a request, and which headers, but not the
signature itself.
"""

import email.utils
import hashlib
import http.server
import re
import secrets
import ssl
import threading
from urllib.parse import parse_qs, urlsplit

from tests import cloud


class Refusal(Exception):
    def __init__(self, status, code=""):
        self.status, self.code = status, code


class S3:
    def __init__(self, bucket="kv", files=None):
        self.bucket, self.objects, self.requests = bucket, {}, []
        # Gives (status, code) to refuse a request, from its method and key. A listing's key is "".
        self.refuse = lambda method, key: None
        # The objects whose replies break off.
        self.truncated = set()
        # For a directory bucket: each valid session's token, by its key.
        self.sessions = {}
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.s3, self.port = self, self._server.server_port
        if files:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(files["cert_file"], files["key_file"])
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        endpoint = f"{'https' if files else 'http'}://127.0.0.1:{self.port}"
        self.options = {"bucket": bucket, "prefix": "p", "endpoint": endpoint, **cloud.KEYS}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def serve(self, method, target, headers, body):
        url = urlsplit(target)
        query = parse_qs(url.query, keep_blank_values=True)
        is_in_path = url.path.split("/")[1] == self.bucket
        if not (is_in_path or headers["Host"].startswith(f"{self.bucket}.")):
            raise Refusal(404, "NoSuchBucket")
        key = url.path.removeprefix(f"/{self.bucket}" if is_in_path else "").lstrip("/")
        self.requests.append((method, target))
        if refusal := self.refuse(method, key):
            raise Refusal(*refusal)
        self._check_signer(
            headers, needs_session=self.bucket.endswith("--x-s3") and query != {"session": [""]}
        )
        if "session" in query:
            return self._new_session()
        if "list-type" in query:
            return self._list(query.get("prefix", [""])[0])
        if method == "DELETE":
            self.objects.pop(key, None)
            return b""
        if method == "PUT" and not headers["If-Match"]:
            if headers["If-None-Match"] and key in self.objects:
                raise Refusal(412, "PreconditionFailed")
        elif key not in self.objects:
            raise Refusal(404, "NoSuchKey")
        if method == "PUT":
            self.objects[key] = body
            return b""
        return self.objects[key]

    def _check_signer(self, headers, needs_session):
        signer, signed = re.search(r"=([^/]+)/.*Headers=([^,]+)", headers["Authorization"]).groups()
        if {name for name in map(str.lower, headers) if name.startswith("x-amz-")} - {
            *signed.split(";")
        }:
            raise Refusal(403, "AccessDenied")
        if needs_session:
            if self.sessions.get(signer, "") != headers["x-amz-s3session-token"]:
                raise Refusal(403, "AccessDenied")
        elif signer != cloud.KEYS["access_key_id"]:
            raise Refusal(403, "InvalidAccessKeyId")

    def _new_session(self):
        key = secrets.token_hex(8)
        self.sessions[key] = f"token-hunter2-{key}"
        return (
            f"<CreateSessionResult><Credentials><SessionToken>{self.sessions[key]}</SessionToken>"
            f"<SecretAccessKey>hunter2</SecretAccessKey><AccessKeyId>{key}</AccessKeyId>"
            "<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
        ).encode()

    def _list(self, prefix):
        if self.bucket.endswith("--x-s3") and prefix and not prefix.endswith("/"):
            raise Refusal(400, "InvalidRequest")
        rows = [
            f"<Contents><Key>{key}</Key><Size>{len(body)}</Size>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for key, body in self.objects.copy().items()
            if key.startswith(prefix)
        ]
        return f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):
        """A client may hang up at any time."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def serve(self):
        s3, status = self.server.s3, 200
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            body = s3.serve(self.command, self.path, self.headers, sent)
        except Refusal as refusal:
            status = refusal.status
            body = f"<Error><Code>{refusal.code}</Code></Error>".encode() if refusal.code else b""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Last-Modified", email.utils.formatdate(usegmt=True))
        self.end_headers()
        if self.command == "GET" and self.path.endswith(tuple(s3.truncated)):
            body, self.close_connection = body[:-1], True
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_DELETE = serve
