"""Serve a model over HTTP."""

import argparse
from functools import partial
from typing import Any

from baton.cli.flags import add_model
from baton.cli.parsing import add_config
from baton.cli.scaling import ScalingFlags, add_scaling_flags
from baton.cli.serving import Http, add_http_flags, add_log_flags, begin
from baton.core.errors import StartupError
from baton.deploy.options import Options, add_options
from baton.deploy.secret import cluster_secret


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_model(parser)
    add_config(parser)
    add_http_flags(parser)
    add_log_flags(parser)
    parser.add_argument("--ray", metavar="ADDRESS", help="have the Ray cluster at HOST:PORT, or auto, run the workers")
    add_scaling_flags(parser)
    add_options(parser)


def run(model: str, ray: str | None, log_format: str, enable_log_requests: bool, **arguments: Any) -> None:
    http, scaling, options = Http.take_from(arguments, model), ScalingFlags(arguments), Options(**arguments)
    limits = scaling.limits(options, has_ray=ray is not None)
    if taken := options.adapter_paths.keys() & http.names:
        raise StartupError(f"--lora-modules: {min(taken)} is the name of the model")
    if ray is not None and http.fronts > 1:
        raise StartupError("--api-server-count cannot be above 1 with --ray; use `baton router` and `baton worker`")
    begin(log_format, enable_log_requests)

    from baton.deploy.setup import Wiring

    # Workers listen where the API does, so that another server can redeem a ticket.
    wiring = Wiring(cluster_secret(must_be_shared=False), http.host, 0, log_format, enable_log_requests)
    if http.fronts > 1:
        http.serve_fronts(model, options, wiring, has_own_workers=True)
    elif ray is None:
        from baton.engine.local import LocalEngine

        http.serve(partial(LocalEngine, model, options, wiring, http.names[0]))
    else:
        from baton.engine.ray import RayEngine

        http.serve(partial(RayEngine, model, options, wiring, http.names[0], ray, limits))
