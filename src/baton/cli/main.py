"""Parses the command line, and turns a failure into one line and an exit status."""

import io
import os
import resource
import sys

from baton.cli import bench, chat, drain, plan, role, router, run_batch, serve, status, worker
from baton.cli.parsing import parse_command
from baton.core.errors import BatonError
from baton.deploy.options import Parser
from baton.telemetry.logs import configure_log, report_failure


def command_parser() -> Parser:
    parser = Parser(prog="baton", description="Serves language models, with prefill and decode on separate workers.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in (serve, router, worker, run_batch, chat, status, role, drain, bench, plan):
        name = command.__name__.rpartition(".")[2].replace("_", "-")
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    parser.commands = dict(commands.choices)
    return parser


def main() -> int:
    configure_log()
    # Names and labels may have characters that the locale lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser, words = command_parser(), sys.argv[1:]
    # Each client is a socket, and the usual soft limit is far below what a server queues or a benchmark sends.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        if words and words[0] in parser.commands:
            arguments = parse_command(parser.commands[words[0]], words[1:])
            arguments.pop("run")(**arguments)
        elif parser.parse_args(words).version:
            from importlib.metadata import version

            print(f"baton {version('baton-serve')}")
        else:
            parser.print_help()
    except BatonError as error:
        report_failure(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Its reader has seen enough. Without this, the flush at exit would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
