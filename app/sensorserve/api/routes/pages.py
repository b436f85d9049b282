"""The status page's files. They hold no data: the page asks the API for it."""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

_FOLDER = Path(__file__).parents[1] / "static"
FILES = {f"/static/{path.name}": path for path in _FOLDER.iterdir()} | {"/": _FOLDER / "index.html"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


def _add(route: str, path: Path) -> None:
    @router.get(route)
    async def page(request: Request) -> FileResponse:
        return FileResponse(path, headers=_HEADERS)


for each in FILES.items():
    _add(*each)
