"""The HTTP routes. This module imports FastAPI, so it is itself imported only on use."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import asdict
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.requests import ClientDisconnect

from runner.errors import RunnerError
from runner.inference import Predictor
from runner.nn import fixed_weights
from runner.server._queue import Answer, Answerer, Queue
from runner.server._request import Limits, Refusal, ServedInputs, parse_request

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"
)
# A larger body is parsed in a thread, so that other clients are not kept waiting.
_SMALL_BODY = 1 << 16


def build_app(predictor: Predictor, limits: Limits, trust_code: bool) -> FastAPI:
    inputs, assembly = ServedInputs(predictor, trust_code), predictor.assembly
    outputs = [each.output_series for each in assembly.runners]
    outputs += [name for name, _ in assembly.main.postprocess or ()]
    for name in "duration", "warnings":
        if name in outputs:
            raise RunnerError(f"an output series is called '{name}', which an answer needs itself")
    queue = Queue(Answerer(predictor, inputs, limits.max_length), limits.max_queue)
    page = (resources.files(__package__) / "page.html").read_text("utf-8")

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with queue.working(fixed_weights(predictor.int8)):
            yield

    # FastAPI's documentation pages are switched off, since they load scripts from other hosts.
    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.get("/")
    async def front() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    @app.get("/health")
    async def health() -> Response:
        series = {"inputs": inputs.needed, "arrays": inputs.from_files, "outputs": outputs}
        load = {"queue": queue.depth, "limits": asdict(limits)}
        return _json({"status": "ok", "name": assembly.main.name, **series, **load})

    @app.post("/run")
    async def run(request: Request) -> Response:
        started = time.perf_counter()
        try:
            given = await _body(request, limits.max_body), inputs, limits
            if len(given[0]) > _SMALL_BODY:
                parsed = await asyncio.to_thread(parse_request, *given)
            else:
                parsed = parse_request(*given)
            with queue.holding(parsed) as future:
                answer = await _unless_gone(request, future)
        except Refusal as refusal:
            answer = refusal
        except asyncio.CancelledError:  # This is how uvicorn ends requests when it stops.
            answer = Refusal("server", "it is stopping", 503)
        duration = {"duration": time.perf_counter() - started}
        if isinstance(answer, Refusal):
            return _json({"error": str(answer), "field": answer.field, **duration}, answer.status)
        return _json({**answer, **duration})

    return app


async def _unless_gone(request: Request, future: Future[Answer]) -> Answer:
    """Wait for the answer, but only for as long as the client does."""
    answered = asyncio.wrap_future(future)
    # Once the body has been read, the only message still to come is that the client has gone.
    gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answered, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
    return answered.result() if answered.done() else Refusal("client", "it has gone")


async def _body(request: Request, limit: int) -> bytes:
    too_large = Refusal("body", f"it has over {limit:,} bytes", 413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise Refusal("body", "it was cut off") from None
    return bytes(body)


def _json(content: Mapping[str, Any], status: int = 200) -> Response:
    headers = {"X-Content-Type-Options": "nosniff"} | (
        {"Retry-After": "1"} if status == 429 else {}
    )
    return Response(json.dumps(content), status, headers, "application/json")
