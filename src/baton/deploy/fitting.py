"""Whether a model fits this host, and if not, which flags would make it. Its config is enough to tell."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from baton.backends.choose import AnyBackend, choose_backend
from baton.backends.encoding import BFLOAT16, FLOAT32, INT8
from baton.backends.graph import Graph
from baton.core.errors import StartupError
from baton.core.sizes import describe_bytes
from baton.core.state import Kind
from baton.deploy.options import Options
from baton.deploy.sizing import size_all_pools, with_roomy_gpus


class _Remedy(NamedTuple):
    flags: str
    graph: Graph
    backend: AnyBackend


def fitted_pools(
    graph: Graph, backend: AnyBackend, demands: list[tuple[Options, int]], host_share: float
) -> list[dict[Kind, int]]:
    """`demands` has each worker's options and context length."""
    spec = graph.state_spec(demands[0][0].block_size)

    def pools(graph: Graph, backend: AnyBackend) -> list[dict[Kind, int]]:
        return size_all_pools(spec, demands, graph, with_roomy_gpus(backend, graph), host_share)

    try:
        return pools(graph, backend)
    except StartupError as error:
        advice = ""
        for remedy in _remedies(graph, backend):
            size = describe_bytes(remedy.backend.layout(remedy.graph).total_bytes)
            try:
                pools(remedy.graph, remedy.backend)
            except StartupError:
                advice = f". It would not fit even with {remedy.flags} ({size} of weights)"
            else:
                advice = f". It would fit with {remedy.flags} ({size} of weights)"
                break
        raise StartupError(f"{error}{advice}") from error


def _remedies(graph: Graph, backend: AnyBackend) -> Iterator[_Remedy]:
    """Each gives up more than the one before."""
    flags = ""
    halved = [
        replace(spec, encoding=BFLOAT16) if spec.use != "plain" and spec.encoding == FLOAT32 else spec
        for spec in graph.weights
    ]
    if halved != graph.weights:
        graph, flags = replace(graph, weights=halved), "--dtype bfloat16 "
        yield _Remedy(flags.strip(), graph, backend)
    if backend.uses_torch:
        flags += "--device cpu " if backend.gpus else "--backend native "
        backend = choose_backend("cpu", None, None)
        yield _Remedy(flags.strip(), graph, backend)
    multiplied = {id(product.spec) for product in graph.products([*graph.body, *graph.head])}
    if all(spec.encoding != INT8 for spec in graph.weights):
        quantized = [replace(spec, encoding=INT8) if id(spec) in multiplied else spec for spec in graph.weights]
        yield _Remedy(f"{flags}--quantization int8", replace(graph, weights=quantized), backend)
