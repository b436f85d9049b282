"""The outermost middleware, which every HTTP request passes through."""

import asyncio
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sensorserve.api.context import MODEL_KEY, SCOPE_KEY, receive_body, route_path
from sensorserve.api.errors import EXPECTED_ERRORS, Reply, error_reply
from sensorserve.api.fast_path import FastPath, Target
from sensorserve.api.request_log import RequestTracker
from sensorserve.codecs.codec import Headers
from sensorserve.serving.requests.budget import Reservation
from sensorserve.serving.service import Service

DECLINED_KEY = "sensorserve.declined"  # In an ASGI scope: the fast path has declined already.
_START = "http.response.start"
_Outcome = tuple[Reply, Exception | None]


class RequestMiddleware:
    """Gives each request an id and a memory reservation, and counts and logs it at the end."""

    def __init__(self, app: ASGIApp, service: Service, fast_path: FastPath | None) -> None:
        self._app, self.service, self.fast_path = app, service, fast_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves the request on the fast path if it can, and otherwise through the router."""
        headers, memory = dict(scope["headers"]), Reservation(self.service.budget)
        tracker = RequestTracker(scope["method"], scope["path"], headers)
        scope[SCOPE_KEY] = self.service, memory
        scope.pop("route", None)  # A host application's route must not label our metrics.
        status, complete, route, unexpected = 500, False, None, None

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status, complete
            if message["type"] == _START:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", tracker.id)]
            else:
                complete = not message.get("more_body")
            return send(message)

        is_plain_post = scope["method"] == "POST" and not scope.get("query_string")
        try:
            if is_plain_post and self.fast_path and DECLINED_KEY not in scope:
                target = self.fast_path.match(route_path(scope), headers)
                outcome = target and await self._try_fast_path(target, headers, memory, receive)
                if isinstance(outcome, bytes):
                    memory.set(0)
                    receive = _replay_body(outcome, receive)
                elif target and outcome:
                    route, ((status, lines, body), unexpected) = target.route, outcome
                    scope[MODEL_KEY] = target.model
                    lines += (b"content-length", b"%d" % len(body)), (b"x-request-id", tracker.id)
                    await send({"type": _START, "status": status, "headers": [*lines]})
                    return await send({"type": "http.response.body", "body": body})
            await self._app(scope, receive, send_with_id)
            status = status if complete else 499  # The client did not read the whole response.
        except Exception as error:
            unexpected = error
            if not complete:  # Otherwise a 500 has been sent, and the connection can stay open.
                raise
        finally:
            memory.set(0)
            fast, route = route is not None, route or getattr(scope.get("route"), "path", "other")
            tracker.finish(self.service, route, status, unexpected, scope.get(MODEL_KEY), fast=fast)

    async def _try_fast_path(
        self, target: Target, headers: Headers, memory: Reservation, receive: Receive
    ) -> _Outcome | bytes:
        """Returns the response or, if the fast path declines, the body that has been read."""
        assert self.fast_path is not None
        try:
            body = await receive_body(receive, memory, self.service.settings)
        except EXPECTED_ERRORS as error:
            return error_reply(target.route, error), None
        future: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()

        def respond(reply: Reply, unexpected: Exception | None) -> None:
            if not future.cancelled():
                future.set_result((reply, unexpected))

        started = self.fast_path.start(target, headers, body, memory, respond)
        return await future if started else body


def _replay_body(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` whose first message is the body that has already been read."""
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay
