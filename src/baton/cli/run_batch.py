"""Answer a file of requests in OpenAI's batch format."""

import argparse
import json
import logging
import secrets
import signal
from pathlib import Path
from typing import Any

from baton.cli.flags import add_model
from baton.cli.parsing import add_config
from baton.cli.serving import add_log_flags, begin
from baton.deploy.options import Options, add_options

# A job cannot go on with other values of these.
_DECIDING_OPTIONS = """revision tokenizer dtype quantization kv_cache_dtype chat_template generation_config
    override_generation_config seed lora_modules max_model_len"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_model(parser)
    add_config(parser)
    add = parser.add_argument
    add("-i", "--input-file", required=True, type=Path, metavar="IN", help="a request on each line")
    text = "gets a result on each line; if it has some already, the job goes on after them"
    add("-o", "--output-file", required=True, type=Path, metavar="OUT", help=text)
    add("--served-model-name", nargs="+", metavar="NAME", help="what the requests call it (default: MODEL)")
    add_log_flags(parser)
    add_options(parser, lambda name: name != "max_waiting")


def run(
    model: str,
    input_file: Path,
    output_file: Path,
    served_model_name: list[str] | None,
    log_format: str,
    enable_log_requests: bool,
    **arguments: Any,
) -> None:
    options, names = Options(max_waiting=2**31, **arguments), served_model_name or [model]
    begin(log_format, enable_log_requests)
    # An unfinished job must not look like a finished one.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))

    import uvloop

    from baton.deploy.setup import Wiring
    from baton.engine.local import LocalEngine
    from baton.serve.batch import answer_all
    from baton.serve.batch_files import BatchFiles

    async def work(files: BatchFiles) -> None:
        wiring = Wiring(secrets.token_bytes(32), log_format=log_format, log_requests=enable_log_requests)
        async with LocalEngine(model, options, wiring, names[0]) as engine:
            await answer_all(engine, names, files, options.seed)

    given = {name: arguments[name] for name in _DECIDING_OPTIONS.split() if name in arguments}
    with BatchFiles.open(input_file, output_file, json.dumps([model, names, given])) as files:
        if not files.is_finished:
            uvloop.run(work(files))
    logging.getLogger("baton").info("%s has %d results, of which %d are errors", output_file, files.done, files.failed)
