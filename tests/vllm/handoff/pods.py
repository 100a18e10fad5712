"""Servers in network namespaces of their own, with names that follow their addresses."""

import itertools
import os
import subprocess
import sys
import threading

from tests.push.processes import Network
from tests.vllm.servers import Process, Server

SUBNET, DOMAIN = "10.77.0.0/24", "pods.test"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Cluster:
    """A bridge in the calling thread's namespace, which must be a private one."""

    def __init__(self, folder):
        self.folder, self.addresses = folder, {}
        self.numbers = itertools.count(2)
        self._hosts = folder / "hosts"
        self._hosts.touch()
        self.publish()
        for command in ("link add pods type bridge", "address add 10.77.0.1/24 dev pods"):
            ip(command)
        ip("link set pods up")
        script = f'mount --bind {self._hosts} /etc/hosts && exec "$@"'
        # A command that starts with this sees the cluster's names.
        self.with_names = ["unshare", "--mount", "sh", "-c", script, "-"]

    def publish(self):
        rows = [f"{address} {name}\n" for name, address in self.addresses.items()]
        with open(self._hosts, "r+") as file:  # In place and at one size, since it is mounted.
            file.write("".join(["127.0.0.1 localhost\n", *rows]).ljust(4000) + "\n")

    def proxy(self, prefills, decodes):
        command = [*self.with_names, sys.executable, "-m", "xferkit", "proxy", "--port=8000"]
        for flag, pods in (("--prefill", prefills), ("--decode", decodes)):
            command += [flag, *(f"{pod.name}:8000" for pod in pods)]
        return Process(self.folder / "proxy.log", command, 8000)

    def close(self):
        ip("link delete pods")


class Pod:
    def __init__(self, cluster, name, model, config):
        self.name, self._cluster, self._serves = f"{name}.{DOMAIN}", cluster, (model, config)
        self.start()

    def start(self):
        """Each time in a new namespace, at a new address."""
        cluster, number = self._cluster, next(self._cluster.numbers)
        address, self._link, self._network = f"10.77.0.{number}", f"pod{number}", Network()
        bridge = f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"
        self._network.ip(f"link add eth0 type veth peer name {self._link} netns {bridge}")
        self._network.ip(f"address add {address}/24 dev eth0")
        self._network.ip("link set eth0 up")
        ip(f"link set {self._link} master pods up")
        cluster.addresses[self.name] = address
        cluster.publish()
        prefix = ["nsenter", f"--net={self._network.path}", *cluster.with_names]
        flags = ("--host=0.0.0.0", "--port=8000", "--max-num-batched-tokens=512")
        log = cluster.folder / f"{self.name}-{number}.log"
        self.server = Server(log, *self._serves, *flags, prefix=prefix)
        self.server.url = f"http://{address}:8000"

    def kill(self, *, silently=False):
        """`silently`, no peer hears that its connections have ended."""
        if silently:
            ip(f"link set {self._link} down")
        self.server.kill()
        self._network.close()
