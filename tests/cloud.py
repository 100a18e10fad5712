"""Real S3 and Redis servers on loopback, and relays that make them slow or faulty."""

import asyncio
import contextlib
import itertools
import json
import math
import os
import shutil
import subprocess
import threading
import time

from tests.services import listens
from tests.support import eventually
from tests.vllm.servers import free_port

KEYS = {"access_key_id": "dummy-id", "secret_access_key": "dummy-hunter2"}
READER_KEYS = {"access_key_id": "dummy-reader", "secret_access_key": "dummy-hunter3"}


def forbid_other_credentials(monkeypatch, folder):
    """No test may find a real key, or ask a metadata address for one."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "aws-credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(folder / "aws-config"))
    monkeypatch.setenv("BOTO_CONFIG", str(folder / "boto"))


def certificates(folder):
    """An authority, and a certificate of its for 127.0.0.1 that serves both ends."""
    files = {name: folder / f"{name}.pem" for name in ("ca_file", "cert_file", "key_file")}
    new = ["openssl", "req", "-x509", "-nodes", "-days", "2"]
    new += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    authority = ["-subj=/CN=tests", "-addext", "keyUsage=keyCertSign"]
    authority += ["-keyout", folder / "ca.key", "-out", files["ca_file"]]
    leaf = ["-subj=/CN=server", "-CA", files["ca_file"], "-CAkey", folder / "ca.key"]
    leaf += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    leaf += ["-keyout", files["key_file"], "-out", files["cert_file"]]
    for arguments in (authority, leaf):
        subprocess.run([*new, *arguments], check=True, capture_output=True)
    return files


class _Server:
    def start(self):
        assert shutil.which(self.command[0]), f"{self.command[0]} is missing: see .ci/run"
        with open(self.folder / "server.log", "a") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        eventually(lambda: listens(self.process, self.port), timeout=180)

    def close(self):
        self.process.kill()
        self.process.wait()


class Seaweed(_Server):
    """SeaweedFS with one bucket, over HTTP on `port` and over TLS on `tls_port`."""

    def __init__(self, folder):
        self.folder, self.files = folder, certificates(folder)
        first = free_port(9)
        self.port, self.tls_port = first, first + 1
        self.options = {"bucket": "kv-cache", "endpoint": f"http://127.0.0.1:{self.port}", **KEYS}
        users = [self._user(KEYS, "Admin"), self._user(READER_KEYS, "Read", "List")]
        (folder / "users.json").write_text(json.dumps({"identities": users}))
        flags = {"dir": folder, "ip": "127.0.0.1", "s3": "true", "s3.config": "users.json"}
        names = ["s3.port", "s3.port.https", "s3.port.grpc"]
        for part in ("master", "volume", "filer"):
            names += [f"{part}.port", f"{part}.port.grpc"]
        flags |= {name: first + offset for offset, name in enumerate(names)}
        flags |= {"s3.cert.file": self.files["cert_file"], "s3.key.file": self.files["key_file"]}
        flags |= {"s3.port.iceberg": 0, "master.telemetry": "false", "volume.minFreeSpace": 0}
        flags |= {"master.volumeSizeLimitMB": 30000, "volume.max": 100}
        flags |= {"master.raftHashicorp": "true", "master.electionTimeout": "1s"}
        flags |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
        self.command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        self.start()
        self.admin.create_bucket(Bucket="kv-cache")
        for _ in range(2):  # A new server holds up all writes but its first for some 15 s.
            self.admin.put_object(Bucket="kv-cache", Key="ready", Body=b"?" * 5000)

    @property
    def admin(self):
        """Another client than the plugin's."""
        import botocore.config
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.options["endpoint"],
            aws_access_key_id=KEYS["access_key_id"],
            aws_secret_access_key=KEYS["secret_access_key"],
            config=botocore.config.Config(retries={"max_attempts": 10}, proxies={}),
        )

    def keys(self):
        pages = self.admin.get_paginator("list_objects_v2").paginate(Bucket="kv-cache")
        return sorted(one["Key"] for page in pages for one in page.get("Contents", ()))

    @staticmethod
    def _user(keys, *actions):
        credentials = {"accessKey": keys["access_key_id"], "secretKey": keys["secret_access_key"]}
        return {"name": keys["access_key_id"], "credentials": [credentials], "actions": actions}


class Redis(_Server):
    """One server, with `admin` as the test's own client."""

    def __init__(self, folder, *flags, program="redis-server", password=None, port=None):
        import redis

        folder.mkdir(exist_ok=True)
        self.folder, self.port = folder, port or free_port()
        self.options = {"url": f"redis://127.0.0.1:{self.port}"}
        self.command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.command += ["--maxmemory", "2gb", "--maxmemory-policy", "allkeys-lru"]
        self.command += [*map(str, flags), *(["--requirepass", password] if password else [])]
        self.admin = redis.Redis("127.0.0.1", self.port, password=password, protocol=2)
        self.start()

    def keys(self):
        return sorted(self.admin.keys())

    def announce(self, port):
        """Makes a cluster's clients reach this node through another port."""
        self.admin.config_set("cluster-announce-port", port)

    def close(self):
        self.admin.close()
        super().close()


class Relay:
    """Passes TCP on to a port of loopback.

    `delay` holds back all that a client sends, as distance would. `meddle(data)` sees each piece
    that a client sends, and may give bytes to answer in the server's place, or a number: how many
    more bytes of replies pass before the connection is cut.
    """

    def __init__(self, port):
        self.delay, self.meddle = 0.0, lambda data: None
        # Nothing that a client sends passes until it has sent these bytes.
        self.hold_until = b""
        # A connection stalls at the first piece for which this is true, until `release`.
        self.stall_at, self.stalled = lambda data: False, []
        self.resets_stalled = False
        # The bytes a second that all replies share.
        self.bandwidth, self._link_free_at = math.inf, 0.0
        self._target, self._loop = port, asyncio.new_event_loop()
        listening = asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=2048, limit=1 << 20)
        self._server = self._loop.run_until_complete(listening)
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result(30)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def stall(self, sign, turns=range(99)):
        """Counts the pieces that have these bytes, and stalls at those of these numbers."""
        count = itertools.count()
        self.stall_at = lambda data: sign in data and next(count) in turns

    def stall_no_more(self):
        self.stall_at = lambda data: False

    def release(self):
        """Delivers what the stalled clients had sent, as TCP does when a link is back, though they
        have given up. Returns once the server has dealt with it."""

        async def deliver():
            while self.stalled:
                await self.stalled.pop(0)()

        asyncio.run_coroutine_threadsafe(deliver(), self._loop).result(30)

    async def _stop(self):
        self._server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _cross_link(self, nbytes):
        now = time.monotonic()
        self._link_free_at = max(self._link_free_at, now) + nbytes / self.bandwidth
        await asyncio.sleep(self._link_free_at - now)

    async def _serve(self, client_in, client_out):
        budget, queue, held = None, asyncio.Queue(), []
        answered, delivered = asyncio.Event(), asyncio.Event()

        async def deliver():
            while not queue.empty():
                held.append(queue.get_nowait()[1])
            server_out.writelines(held)
            await server_out.drain()
            await answered.wait()
            await asyncio.sleep(0.02)  # The first reply may come before the last command is run.
            delivered.set()

        async def take():
            data = b""
            while more := await client_in.read(1 << 20):
                if self.hold_until not in (data := data + more):
                    continue
                queue.put_nowait((time.monotonic() + self.delay, data))
                # What follows the awaited bytes may come in a later piece, and must pass too.
                data = self.hold_until = b""

        async def forward():
            nonlocal budget
            while True:
                due, data = await queue.get()
                await asyncio.sleep(due - time.monotonic())
                if self.stall_at(data):
                    held.append(data)
                    self.stalled.append(deliver)
                    if self.resets_stalled:
                        client_out.close()
                    await asyncio.Event().wait()
                if isinstance(action := self.meddle(data), bytes):
                    client_out.write(action)
                    await client_out.drain()
                    # The rest of the request is read and dropped, until the client hangs up.
                    await asyncio.Event().wait()
                budget = budget if action is None else action
                server_out.write(data)
                await server_out.drain()

        async def answer():
            nonlocal budget
            while budget != 0 and (data := await server_in.read(budget or 1 << 20)):
                if held:
                    answered.set()
                    continue
                data = data[:budget]
                budget = budget and budget - len(data)
                await self._cross_link(len(data))
                client_out.write(data)
                await client_out.drain()

        with contextlib.closing(client_out), contextlib.suppress(OSError, asyncio.CancelledError):
            server_in, server_out = await asyncio.open_connection("127.0.0.1", self._target)
            tasks = [asyncio.create_task(work()) for work in (take, forward, answer)]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if held:
                    await delivered.wait()
            finally:
                server_out.close()
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
