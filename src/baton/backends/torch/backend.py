"""The Triton kernels, or PyTorch's own ops, as a backend. Only a worker that runs it imports PyTorch."""

from baton.backends.backend import Backend
from baton.backends.executor import Capacity, Executor
from baton.backends.graph import Graph
from baton.backends.memory import SharedMemory
from baton.backends.torch.sizes import activation_bytes


class TorchBackend(Backend, frozen=True):
    name = "torch"
    ops = (
        "Embed",
        "Norm",
        "Linear",
        "BundledLinear",
        "Route",
        "WeightedSum",
        "Elementwise",
        "Reorder",
        "RopeAngles",
        "Rope",
        "Attention",
        "LatentAttention",
        "Convolution",
        "Scan",
        "DeltaRule",
    )
    encodings = "float32", "float16", "bfloat16"
    uses_torch = True
    shares_weights = False

    def caveats(self) -> list[str]:
        rounding = "PyTorch's own CPU ops round differently in each batch, so the same-answer promise is off"
        return [] if self.kernels == "triton" else [rounding]

    def hardware(self, device: str) -> str:
        import torch

        return self.kernels if device == "cpu" else f"triton on {torch.cuda.get_device_name(device)}"

    def host_weight_bytes(self, graph: Graph, workers: int) -> int:
        """On a CPU, each worker widens 16-bit weights into a copy of its own."""
        return self.layout(graph).total_bytes * (1 if self.gpus else 1 + 2 * workers)

    def activation_bytes(self, graph: Graph, max_rows: int) -> int:
        return activation_bytes(graph, max_rows)

    def start(self, graph: Graph, weights: SharedMemory, capacity: Capacity, device: str, threads: int) -> Executor:
        from baton.backends.torch.executor import TorchExecutor

        return TorchExecutor(graph, weights, capacity, device=device, triton=self.kernels == "triton", threads=threads)
