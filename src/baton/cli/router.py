"""Serve the API for workers that are started separately."""

import argparse
from functools import partial
from typing import Any

from baton.cli.flags import add_model
from baton.cli.parsing import add_config
from baton.cli.serving import Http, add_http_flags, add_log_flags, begin
from baton.deploy.options import FRONT_OPTIONS, Options, add_options
from baton.deploy.secret import cluster_secret

_OPTIONS = {"revision", "tokenizer", "max_model_len", "lease_seconds", *FRONT_OPTIONS}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_model(parser)
    add_config(parser)
    add_http_flags(parser)
    add_log_flags(parser)
    add_options(parser, _OPTIONS.__contains__)


def run(model: str, log_format: str, enable_log_requests: bool, **arguments: Any) -> None:
    http, options = Http.take_from(arguments, model), Options(**arguments)
    begin(log_format, enable_log_requests)

    from baton.deploy.setup import Wiring
    from baton.engine.cluster import ClusterEngine

    wiring = Wiring(cluster_secret(must_be_shared=True), log_format=log_format, log_requests=enable_log_requests)
    if http.fronts > 1:
        http.serve_fronts(model, options, wiring, has_own_workers=False)
    else:
        http.serve(partial(ClusterEngine, model, options, wiring.secret, http.names[0]))
