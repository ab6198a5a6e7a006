"""Network namespaces of a test's own, from which nothing else can be reached."""

import contextlib
import ctypes
import os
import shutil
import subprocess

import pytest

from support.engines import wait_until

_CLONE_NEWNET = 0x40000000


def run(command, *prefix):
    subprocess.run([*prefix, *command.split()], check=True)


@contextlib.contextmanager
def own_network():
    """Moves this thread, and all that it starts, to a namespace with only loopback."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as usual:
        if not shutil.which("ip") or libc.unshare(_CLONE_NEWNET):
            pytest.skip("network namespaces need root and iproute2")
        try:
            run("ip link set lo up")
            yield
        finally:
            assert not libc.setns(usual.fileno(), _CLONE_NEWNET)


@contextlib.contextmanager
def hosts(*names):
    """This thread is 10.0.0.1, on a bridge with a port for each host. Yields each host's command prefix."""
    with own_network(), contextlib.ExitStack() as stack:
        for command in ("link add br0 type bridge", "address add 10.0.0.1/24 dev br0", "link set br0 up"):
            run(f"ip {command}")
        yield {name: _add_host(stack, name, f"10.0.0.{number}") for number, name in enumerate(names, 2)}


def _add_host(stack, name, address):
    anchor = stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
    wait_until(lambda: os.readlink(f"/proc/{anchor.pid}/ns/net") != os.readlink("/proc/thread-self/ns/net"))
    prefix = ["nsenter", f"--net=/proc/{anchor.pid}/ns/net"]
    run(f"ip link add name {name} type veth peer name eth0 netns {anchor.pid}")
    run(f"ip link set dev {name} master br0 up")
    for command in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
        run(f"ip {command}", *prefix)
    return prefix
