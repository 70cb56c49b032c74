"""The web server, on Starlette and Uvicorn. It checks and parses requests on its own thread, and computes nothing."""

import asyncio
import contextlib
import hmac
import socket
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse
from starlette.responses import StreamingResponse
from starlette.routing import Route

from fstep.chat.answers import Answers
from fstep.errors import brief
from fstep.serving import protocol
from fstep.serving.choices import Call, Delta
from fstep.serving.listening import is_loopback
from fstep.serving.protocol import ApiError, ChatRequest, Request, TextRequest
from fstep.serving.responses import Body, Response

_KEEP_ALIVE_SECONDS = 600  # longer than a client's, so that none sends a request as its connection is closed
_ROUTES = "/v1/chat/completions, /v1/completions and /v1/models"


class Door(NamedTuple):
    """What lies behind one base URL."""

    key: str | None
    submit: Callable[[Call], None]
    note_refusal: Callable[[ApiError], None] = lambda _: None
    """A callback for each request that is refused before it is submitted."""


class Server:
    """Serves `model` at the paths `/NAME/v1`, for each name in `doors`. The door "" is at `/v1`.

    `doors` may change while it runs.
    """

    def __init__(self, listener: socket.socket, model: str, answers: Answers, doors: Mapping[str, Door]) -> None:
        self._listener = listener
        self._model = model
        self._answers = answers
        self._doors = doors
        self._created = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        endpoints: list[tuple[str, str, Callable[[HttpRequest], Awaitable[HttpResponse]]]] = [
            ("POST", "chat/completions", self._chat),
            ("POST", "completions", self._text),
            ("GET", "models", self._models),
            ("GET", "models/{model:path}", self._one_model),
        ]
        routes = [
            Route(f"{start}/v1/{path}", endpoint, methods=[method])
            for start in ("", "/{door}")
            for method, path, endpoint in endpoints
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _refusal)
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        self._uvicorn = uvicorn.Server(config)

    @contextlib.contextmanager
    def running(self) -> Iterator[threading.Thread]:
        """Serve on a thread, which ends soon after the block."""

        async def serve() -> None:
            self._loop = asyncio.get_running_loop()
            await self._uvicorn.serve([self._listener])

        thread = threading.Thread(target=lambda: asyncio.run(serve()), name="fstep-http", daemon=True)
        thread.start()
        try:
            yield thread
        finally:
            self._uvicorn.should_exit = True

    def ping(self) -> threading.Event:
        """Return an event that is set once the server's event loop has come round."""
        answered = threading.Event()
        if self._loop:
            self._loop.call_soon_threadsafe(answered.set)
        return answered

    async def _models(self, http: HttpRequest) -> HttpResponse:
        self._door(http)
        return _json({"object": "list", "data": [self._card()]})

    async def _one_model(self, http: HttpRequest) -> HttpResponse:
        self._door(http)
        self._check_model(http.path_params["model"])
        return _json(self._card())

    async def _chat(self, http: HttpRequest) -> HttpResponse:
        return await self._complete(http, ChatRequest)

    async def _text(self, http: HttpRequest) -> HttpResponse:
        return await self._complete(http, TextRequest)

    async def _complete(self, http: HttpRequest, kind: type[Request]) -> HttpResponse:
        door = self._door(http)
        try:
            request = protocol.parse(await _body(http), kind)
            if "door" not in http.path_params:  # an episode's own address has one model, whatever the agent calls it
                self._check_model(request.model)
        except ApiError as error:
            door.note_refusal(error)
            raise
        loop = asyncio.get_running_loop()
        events = asyncio.Queue[Delta | ApiError]()

        def send(event: Delta | ApiError) -> None:
            with contextlib.suppress(RuntimeError):  # the server has ended
                loop.call_soon_threadsafe(events.put_nowait, event)

        async def next_delta() -> Delta:
            if isinstance(event := await events.get(), ApiError):
                raise event
            return event

        call = Call(request, send)
        await run_in_threadpool(door.submit, call)
        self._watchers.add(watcher := asyncio.create_task(_watch(http, call)))
        watcher.add_done_callback(self._watchers.discard)
        response = Response(call, self._model, self._answers)
        choices = [response.choice(await next_delta())]  # up to here, an error still has its status
        if request.stream:
            return StreamingResponse(_chunks(response, choices, next_delta, request), media_type="text/event-stream")
        while not response.is_complete:
            choices.append(response.choice(await next_delta()))
        return _json(response.body(choices))

    def _door(self, http: HttpRequest) -> Door:
        if (door := self._doors.get(http.path_params.get("door", ""))) is None:
            raise HTTPException(404)
        if door.key is None:
            # A web page could otherwise reach it, through a name of its own that points here.
            if not is_loopback(http.url.hostname or ""):
                raise ApiError("Without a key, the server answers only to localhost. Start it with one.", status=403)
        elif not hmac.compare_digest(http.headers.get("authorization", "").encode(), f"Bearer {door.key}".encode()):
            raise ApiError("The API key is not the one for this address.", status=401, code="invalid_api_key")
        return door

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            message = f"There is no model {brief(name)} here. This server has {self._model!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def _card(self) -> Body:
        return {"id": self._model, "object": "model", "created": self._created, "owned_by": "fstep"}


async def _body(http: HttpRequest) -> bytes:
    # A web page can send the other types without the browser's asking first.
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("Send the header Content-Type: application/json.", status=415)
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > protocol.MOST_BYTES:
            raise ApiError(f"A request may have {protocol.MOST_BYTES:,} bytes at most.", status=413)
    return bytes(body)


async def _watch(http: HttpRequest, call: Call) -> None:
    """Give up the call once its client has hung up. The same message comes when its response has been sent."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    call.is_abandoned = True
    call.send(ApiError("The client has hung up.", status=499))


async def _chunks(
    response: Response, first: list[Body], next_delta: Callable[[], Awaitable[Delta]], request: Request
) -> AsyncIterator[bytes]:
    def event(body: Body) -> bytes:
        return b"data: " + msgspec.json.encode(body) + b"\n\n"

    yield event(response.body(first, has_usage=False))
    try:
        while not response.is_complete:
            yield event(response.body([response.choice(await next_delta())], is_first=False, has_usage=False))
    except ApiError as error:
        yield event(error.body)
        return
    if request.stream_options and request.stream_options.include_usage:
        yield event(response.body([], is_first=False))
    yield b"data: [DONE]\n\n"


def _json(body: Any, status: int = 200) -> HttpResponse:
    return HttpResponse(msgspec.json.encode(body), status, media_type="application/json")


async def _refusal(http: HttpRequest, error: Exception) -> HttpResponse:
    if isinstance(error, HTTPException):
        asked = f"{http.method} {brief(http.url.path)}"
        error = ApiError(f"There is no {asked}. The server has {_ROUTES}.", status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError(f"The server has failed with a {type(error).__name__}. See its log.", status=500)
    return _json(error.body, error.status)
