"""Applications as users build them, side by side in one process, each under its own prefix."""

from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse

import sensorserve
from sensorserve.api.app import App
from sensorserve.main import app as with_dependency
from sensorserve.settings import Settings


async def require_badge(request: Request, response: Response):
    await request.body()
    response.headers["x-audit"] = "1"
    if "badge" not in request.headers:
        raise HTTPException(418, "No badge")


with_dependency.router.dependencies.append(Depends(require_badge))


@with_dependency.get("/own/{thing}")
def own(thing: str):
    return thing


with_middleware = App(Settings(api_key="key"))


@with_middleware.middleware("http")
async def check_badge(request, call_next):
    await request.body()
    return await call_next(request) if "badge" in request.headers else JSONResponse("No badge", 418)


with_middleware.add_middleware(
    CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]
)


@asynccontextmanager
async def own_lifespan(_):
    yield {"greeting": "hello"}


guarded_host = FastAPI(dependencies=[Depends(require_badge)], lifespan=own_lifespan)
mounted = sensorserve.mount(guarded_host, "/ml")


def one():
    return 1


@mounted.get("/own")
def own_on_the_mounted_app(number: Annotated[int, Depends(one)]):
    return number


mounted.dependency_overrides[one] = lambda: 7


@guarded_host.get("/greeting")
def greeting(request: Request):
    return request.state.greeting


STARTED = {"dependency": with_dependency, "middleware": with_middleware, "host": guarded_host}


@asynccontextmanager
async def start_all(_):
    async with AsyncExitStack() as stack:
        state = {}
        for each in STARTED.values():
            state |= await stack.enter_async_context(each.router.lifespan_context(each)) or {}
        yield state


app = FastAPI(lifespan=start_all)
for name, each in (STARTED | {"unstarted": App(Settings())}).items():
    app.mount(f"/{name}", each)
sensorserve.mount(app, "/ml")
