"""The status page and the API's pages. Their files hold no data: each asks the API for it."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.openapi.docs import get_swagger_ui_oauth2_redirect_html
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse

_OWN, _BUNDLED = Path(__file__).parents[1] / "static", Path(str(files("fastapi_offline")), "static")
_VIEWERS = "redoc.standalone.js", "swagger-ui-bundle.js", "swagger-ui.css"
FILES = {
    "/": _OWN / "index.html",
    "/docs": _OWN / "docs.html",
    "/redoc": _OWN / "docs.html",
    **{f"/static/{path.name}": path for path in _OWN.iterdir()},
    **{f"/static/{name}": _BUNDLED / name for name in _VIEWERS},
}
_POLICY = "default-src 'self'; frame-ancestors 'none'; base-uri 'none'"
_VIEWER_POLICY = "; style-src 'self' 'unsafe-inline'; img-src 'self' data:; worker-src blob:"

router = APIRouter(include_in_schema=False)


def _add(route: str, path: Path) -> None:
    headers = {
        "Content-Security-Policy": _POLICY + (_VIEWER_POLICY if path.stem == "docs" else ""),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }

    @router.api_route(route, methods=["GET", "HEAD"])
    async def page() -> FileResponse:
        return FileResponse(path, headers=headers)


for each in FILES.items():
    _add(*each)


@router.api_route("/openapi.json", methods=["GET", "HEAD"])
async def openapi(request: Request) -> JSONResponse:
    prefix = request.scope.get("root_path", "").rstrip("/")
    return JSONResponse(request.app.openapi() | ({"servers": [{"url": prefix}]} if prefix else {}))


@router.api_route("/docs/oauth2-redirect", methods=["GET", "HEAD"])
async def oauth2_redirect() -> HTMLResponse:
    return get_swagger_ui_oauth2_redirect_html()
