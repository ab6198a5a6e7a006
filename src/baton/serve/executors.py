"""Starts a worker's backend."""

from baton.backends.cpu.executor import CpuExecutor
from baton.backends.executor import Executor
from baton.backends.memory import SharedMemory
from baton.serve.setup import WorkerSetup
from baton.transport.device_pools import DevicePools
from baton.transport.host_pools import HostPools, PoolMemory
from baton.transport.pages import Pools


def describe_hardware(setup: WorkerSetup) -> str:
    """Workers that agree in it round alike."""
    if setup.device != "cpu":
        import torch

        return f"triton on {torch.cuda.get_device_name(setup.device)}"
    return setup.kernels


def start_executor(setup: WorkerSetup, weights: SharedMemory) -> tuple[Executor, Pools]:
    config = setup.config
    if setup.kernels in ("triton", "torch"):
        from baton.backends.torch.executor import TorchExecutor

        on_device = TorchExecutor(
            setup.graph,
            weights,
            device=setup.device,
            triton=setup.kernels == "triton",
            threads=setup.threads,
            max_rows=config.step_tokens,
            max_spans=min(config.max_sequences, config.step_tokens),
            max_length=config.max_length,
            page_tokens=config.spec.page_tokens,
            pool_sizes=config.pool_sizes,
            vocab_size=setup.vocabulary.size,
        )
        return on_device, DevicePools(on_device.pages)
    native = CpuExecutor(
        setup.graph,
        weights,
        instruction_set=setup.kernels,
        threads=setup.threads,
        max_rows=config.step_tokens,
        page_tokens=config.spec.page_tokens,
        pool_sizes=config.pool_sizes,
        vocab_size=setup.vocabulary.size,
    )
    memory = {
        kind: PoolMemory(one.fd, one.bytes.data, config.spec.unit_bytes[kind])
        for kind, one in native.pool_memory.items()
    }
    return native, HostPools(memory)
