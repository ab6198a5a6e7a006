import os

from baton.backends.memory import SharedMemory


def test_it_is_shared_without_a_function_that_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    memory = SharedMemory.create("test", 10)
    memory.bytes[9] = 7
    assert SharedMemory(os.dup(memory.fd), writable=False).bytes[9] == 7
    assert not os.get_inheritable(memory.fd)
