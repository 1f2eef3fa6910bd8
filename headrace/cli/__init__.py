"""The `headrace` command. Its modules import torch only after the arguments have been parsed."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import sys
import time
from collections.abc import Sequence

import headrace
from headrace import errors
from headrace.cli import (
    bench,
    check,
    compare,
    embed,
    export,
    pack,
    predict,
    recipes,
    serve,
    suggest,
    train,
    validate,
)
from headrace.cli.console import print_error
from headrace.cli.flags import Parser
from headrace.config.launch import detect_launch
from headrace.errors import HeadraceError, first_line
from headrace.messages import logging_to_stderr
from headrace.streams import discard_unwritable, guarded_streams

COMMANDS = {
    "train": train,
    "validate": validate,
    "predict": predict,
    "embed": embed,
    "suggest": suggest,
    "compare": compare,
    "export": export,
    "serve": serve,
    "recipes": recipes,
    "check": check,
    "pack": pack,
    "bench": bench,
}
"""Each has `add_arguments(parser)`, and `run(arguments)`, which prints for people and returns
what --json prints. A result with `problems` is a failure."""

RANK_ZERO_LEAD_SECONDS = 2
MEMORY_ADVICE = (
    "Halve --micro-batch-size and double --gradient-accumulation, or add --recompute-mode auto."
)
DISK_ADVICE = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space, or use another disk."
    ),
    **dict.fromkeys((errno.EACCES, errno.EROFS), "Check its permissions, or give another path."),
    errno.ENAMETOOLONG: "Give a shorter name.",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with guarded_streams() as output:
            try:
                status = _run_reporting_errors(list(sys.argv[1:] if argv is None else argv))
            except SystemExit as stop:
                if stop.code:
                    raise
                status = 0  # after --help or --version, whose text may be lost too
            output.flush()
            return status or _stdout_status(output.failure)
    finally:
        discard_unwritable()


def _run_reporting_errors(argv: list[str]) -> int:
    rank = 0
    try:
        launch = detect_launch()
        rank = launch.rank
        if launch.size > 1:  # or each rank would advise against DDP's find_unused_parameters
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        with logging_to_stderr(rank):
            return _run(argv, rank)
    except HeadraceError as error:
        if rank:  # most errors meet every rank, and a launcher ends this one once rank 0 has gone
            time.sleep(RANK_ZERO_LEAD_SECONDS)
        print_error(str(error), rank)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        print_error(f"Out of memory ({first_line(error)}). {MEMORY_ADVICE}", rank)
    except OSError as error:
        if error.errno not in DISK_ADVICE:
            raise
        place = f" ({error.filename})" if error.filename else ""
        print_error(f"{first_line(error)}{place}. {DISK_ADVICE[error.errno]}", rank)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 1


def _stdout_status(failure: OSError | None) -> int:
    if failure is None:
        return 0
    if isinstance(failure, BrokenPipeError):  # as under `| head`
        return 141
    print_error(
        f"Cannot write the result to standard output: {first_line(failure)}. Send it elsewhere."
    )
    return 1


def _run(argv: list[str], rank: int) -> int:
    parser = Parser(prog="headrace", description="Fast, exact training of image classifiers.")
    parser.add_argument("--version", action="version", version=f"headrace {headrace.__version__}")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").strip()
        command = choices.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        module.add_arguments(command)
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        parser.error(f"There is no command '{argv[0]}'.{errors.suggest(argv[0], COMMANDS)}")
    if not argv or argv[0] not in COMMANDS:
        parser.parse_args(argv)
        parser.print_help()
        return 0

    arguments = choices.choices[argv[0]].parse_args(argv[1:])
    with contextlib.redirect_stdout(sys.stderr) if arguments.json else contextlib.nullcontext():
        result = COMMANDS[argv[0]].run(arguments)
    if arguments.json and rank == 0:
        print(json.dumps(result))
    return 1 if result and result.get("problems") else 0


def _is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError) if torch else MemoryError):
        return True
    return "DefaultCPUAllocator" in str(error)  # which has no type of its own
