"""The status page, /docs and /redoc. Their files hold no data; their scripts ask the API for it."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.openapi.docs import get_swagger_ui_oauth2_redirect_html
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse

_STATIC = Path(__file__).with_name("static")
_VENDORED = Path(str(files("fastapi_offline")), "static")
_VIEWERS = "redoc.standalone.js", "swagger-ui-bundle.js", "swagger-ui.css"
STATIC_FILES = {
    "/": _STATIC / "index.html",
    "/docs": _STATIC / "docs.html",
    "/redoc": _STATIC / "docs.html",
    **{f"/static/{p.relative_to(_STATIC)}": p for p in _STATIC.rglob("*") if p.is_file()},
    **{f"/static/{name}": _VENDORED / name for name in _VIEWERS},
}
_POLICY = "default-src 'self'; frame-ancestors 'none'; base-uri 'none'"
_VIEWER_POLICY = "; style-src 'self' 'unsafe-inline'; img-src 'self' data:; worker-src blob:"

router = APIRouter(include_in_schema=False)


def _add_page(route: str, path: Path) -> None:
    headers = {
        "Content-Security-Policy": _POLICY + (_VIEWER_POLICY if path.stem == "docs" else ""),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }

    @router.api_route(route, methods=["GET", "HEAD"])
    async def page() -> FileResponse:
        return FileResponse(path, headers=headers)


for _route, _path in STATIC_FILES.items():
    _add_page(_route, _path)


@router.api_route("/openapi.json", methods=["GET", "HEAD"])
async def openapi(request: Request) -> JSONResponse:
    """Returns the OpenAPI schema, with any root path as its server."""
    prefix = request.scope.get("root_path", "").rstrip("/")
    return JSONResponse(request.app.openapi() | ({"servers": [{"url": prefix}]} if prefix else {}))


@router.api_route("/docs/oauth2-redirect", methods=["GET", "HEAD"])
async def oauth2_redirect() -> HTMLResponse:
    """Completes Swagger UI's login, for a user who has added an OAuth2 dependency."""
    return get_swagger_ui_oauth2_redirect_html()
