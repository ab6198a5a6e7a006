"""Starts a worker's backend."""

from baton.backends.cpu.executor import CpuExecutor
from baton.backends.executor import Executor
from baton.backends.graph import Graph
from baton.backends.memory import SharedMemory
from baton.transport.device_pools import DevicePools
from baton.transport.host_pools import HostPools, PoolMemory
from baton.transport.pages import Pools
from baton.worker.config import WorkerConfig


def describe_hardware(kernels: str, device: str) -> str:
    """Workers that agree in it round alike."""
    if device != "cpu":
        import torch

        return f"triton on {torch.cuda.get_device_name(device)}"
    return kernels


def start_executor(
    graph: Graph, weights: SharedMemory, config: WorkerConfig, kernels: str, device: str, threads: int, vocab_size: int
) -> tuple[Executor, Pools]:
    if kernels in ("triton", "torch"):
        from baton.backends.torch.executor import TorchExecutor

        on_device = TorchExecutor(
            graph,
            weights,
            device=device,
            triton=kernels == "triton",
            threads=threads,
            max_rows=config.step_tokens,
            max_spans=min(config.max_sequences, config.step_tokens),
            max_length=config.max_length,
            page_tokens=config.spec.page_tokens,
            pool_sizes=config.pool_sizes,
            vocab_size=vocab_size,
        )
        return on_device, DevicePools(on_device.pages)
    native = CpuExecutor(
        graph,
        weights,
        instruction_set=kernels,
        threads=threads,
        max_rows=config.step_tokens,
        page_tokens=config.spec.page_tokens,
        pool_sizes=config.pool_sizes,
        vocab_size=vocab_size,
    )
    memory = {
        kind: PoolMemory(one.fd, one.bytes.data, config.spec.unit_bytes[kind])
        for kind, one in native.pool_memory.items()
    }
    return native, HostPools(memory)
