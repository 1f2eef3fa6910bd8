"""Answer HTTP requests with a run or an export, and give a page to try it on."""

from __future__ import annotations

import argparse
import logging
import signal
import socket

from headrace.cli import flags
from headrace.cli.trained import add_checkpoint, add_min_precision, trained_from
from headrace.config.launch import detect_launch
from headrace.errors import HeadraceError, SettingsError, first_line
from headrace.extras import import_extra

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --checkpoint PATH [--port N] [--host ADDRESS] [--min-precision P] ..."
    add_checkpoint(parser)
    port = "port to listen on; 0 takes a free one (default: 8000)"
    parser.add_argument("--port", type=int, default=8000, metavar="N", help=port)
    host = "address to listen on (default: 127.0.0.1, for this machine only)"
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help=host)
    add_min_precision(parser)
    for name, default, metavar, text in (
        ("batch", 8, "N", "most images in one pass of the model"),
        ("queue", 128, "N", "most requests under way; more get a 503"),
        ("upload", 32, "MB", "most megabytes in one request; more get a 413"),
    ):
        text += f" (default: {default})"
        options = {"type": flags.positive, "default": default, "metavar": metavar, "help": text}
        parser.add_argument(f"--max-{name}", **options)  # type: ignore[arg-type]
    common = "threshold", "device"
    flags.add_settings(parser, common, {*common, "precision"})


def run(arguments: argparse.Namespace) -> None:
    for package in ("fastapi", "python_multipart"):
        import_extra(package, "serve", "Serving")
    uvicorn = import_extra("uvicorn", "serve", "Serving")
    if not arguments.checkpoint:
        raise SettingsError("Give the run or the export to serve as --checkpoint PATH.")
    if detect_launch().size > 1:
        raise SettingsError("A server is one process. Start it with no launcher.")
    trained = trained_from(arguments)

    from headrace.evaluation.answers import least_confidence
    from headrace.evaluation.inference import device_for
    from headrace.export.serving.app import make_app
    from headrace.export.serving.batching import Batcher

    least = least_confidence(trained, arguments.min_precision)
    if trained.calibration.unknown_above is None:
        log.info("This model has no cut for its novelty, so no image will be called unknown.")
    with device_for(trained, alone=True, python=True) as device:
        batcher = Batcher(trained, device, arguments.max_batch)
        app = make_app(trained, batcher, least, arguments.max_upload * 10**6, arguments.max_queue)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
        # uvicorn finishes what it has accepted, and then hands the signal on to these.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        with _listening(arguments.host, arguments.port) as listener:
            host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
            log.info(f"Serving {trained.config.model} on http://{host}:{listener.getsockname()[1]}")
            server.run([listener])


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise HeadraceError(
            f"Cannot listen on {host}, port {port}: {first_line(error)}. Give another --port or "
            "--host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
    return listener
