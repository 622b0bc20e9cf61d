"""The Python interface to the server."""

import os
import socket
import sys
from typing import TYPE_CHECKING

from runner.errors import RunnerError, require
from runner.experiment import Experiment
from runner.inference import Predictor
from runner.server._request import Limits

if TYPE_CHECKING:
    from fastapi import FastAPI

Model = Experiment | Predictor | str | os.PathLike[str]
# After a signal, the requests that are under way have this long to end.
_GRACE_SECONDS = 3


def create_app(
    model: Model, *, limits: Limits | None = None, trust_preprocessing: bool = False
) -> "FastAPI":
    """The ASGI application. The server must run its lifespan, which starts the model's thread.

    Args:
        model: A run folder, or a trained experiment whose weights will not change.
        limits: The sizes beyond which a request is refused.
        trust_preprocessing: The run's own readers and preprocessors open no file that their input
            names. Without this promise, a run that has any is refused.
    """
    require("fastapi", "serve")
    from runner.server._app import build_app

    if isinstance(model, Experiment):
        model = model.predictor
    predictor = model if isinstance(model, Predictor) else Predictor.from_folder(model)
    return build_app(predictor, limits or Limits(), trust_preprocessing)


def serve(
    model: Model,
    host: str = "127.0.0.1",
    port: int = 5000,
    *,
    limits: Limits | None = None,
    trust_preprocessing: bool = False,
) -> None:
    """Answer requests until a signal ends it. Port 0 is any free one. See `create_app`."""
    uvicorn = require("uvicorn", "serve")
    app = create_app(model, limits=limits, trust_preprocessing=trust_preprocessing)
    is_ipv6 = ":" in host
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise RunnerError(f"cannot listen at {host}, port {port}: {error}") from None
    with listener:
        # Connections inherit this option. Without it, each answer waits 40 ms for a TCP ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"[{host}]" if is_ipv6 else host
        print(
            f"Serving at http://{address}:{listener.getsockname()[1]}/", file=sys.stderr, flush=True
        )
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)
        uvicorn.Server(config).run([listener])
