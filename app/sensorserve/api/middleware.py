"""What every request passes through, outside all else: its id, its memory, metrics and the log."""

import asyncio
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sensorserve.api.context import MODEL_KEY, SCOPE_KEY, receive_body, route_path
from sensorserve.api.errors import EXPECTED, Reply, error_reply
from sensorserve.api.fast_path import FastPath, Target
from sensorserve.api.request_log import RequestRecord
from sensorserve.codecs.codec import Headers
from sensorserve.serving.admission import Reservation
from sensorserve.serving.service import Service

DECLINED = "sensorserve.declined"  # In a scope: the server has already tried the fast path.

_Outcome = tuple[Reply, Exception | None]


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service, fast_path: FastPath | None) -> None:
        self._app, self.service, self.fast_path = app, service, fast_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, held = dict(scope["headers"]), Reservation(self.service.budget)
        record = RequestRecord(scope["method"], scope["path"], headers)
        scope[SCOPE_KEY] = self.service, held
        scope.pop("route", None)  # A host application's.
        status, complete, route, fault = 500, False, None, None

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", record.id)]
            else:
                complete = not message.get("more_body")
            return send(message)

        try:
            if self.fast_path and DECLINED not in scope and _is_plain_post(scope):
                target = self.fast_path.match(route_path(scope), headers)
                outcome = target and await self._try_fast_path(target, headers, held, receive)
                if isinstance(outcome, bytes):
                    held.set(0)
                    receive = _replaying(outcome, receive)
                elif target and outcome:
                    route, ((status, lines, body), fault) = target.route, outcome
                    scope[MODEL_KEY] = target.model
                    lines += (b"content-length", b"%d" % len(body)), (b"x-request-id", record.id)
                    await send(
                        {"type": "http.response.start", "status": status, "headers": [*lines]}
                    )
                    return await send({"type": "http.response.body", "body": body})
            await self._app(scope, receive, send_with_id)
            status = status if complete else 499  # The client did not take the whole answer.
        except Exception as error:
            fault = error
            if not complete:  # Otherwise the 500 has gone, and the connection can stay.
                raise
        finally:
            held.set(0)
            name = route or getattr(scope.get("route"), "path", "other")
            record.finish(
                self.service, name, status, fault, scope.get(MODEL_KEY), fast=route is not None
            )

    async def _try_fast_path(
        self, target: Target, headers: Headers, held: Reservation, receive: Receive
    ) -> _Outcome | bytes:
        """Returns the answer or, if the fast path declines, the body that it has read."""
        assert self.fast_path is not None
        try:
            body = await receive_body(receive, held, self.service.settings)
        except EXPECTED as error:
            return error_reply(target.route, error), None
        answered: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()

        def respond(reply: Reply, fault: Exception | None) -> None:
            if not answered.cancelled():
                answered.set_result((reply, fault))

        started = self.fast_path.start(target, headers, body, held, respond)
        return await answered if started else body


def _is_plain_post(scope: Scope) -> bool:
    return bool(scope["method"] == "POST" and not scope.get("query_string"))


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` that gives the body once more."""
    waiting = [body]

    async def again() -> Message:
        return {"type": "http.request", "body": waiting.pop()} if waiting else await receive()

    return again
