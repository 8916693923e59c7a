"""The checks that every request passes before its body is read."""

import ipaddress
import re
import secrets
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acc3d.app.config import AppConfig
from acc3d.app.errors import RequestError

STATIC_DIRECTORY = Path(__file__).with_name("static")
PUBLIC_PATHS = ("/static/style.css", "/static/icon.svg")  # for the form that asks for the token
HOST_PATTERN = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
COOKIE_LIFETIME = 30 * 24 * 3600  # seconds
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def create_error_response(error: RequestError) -> Response:
    headers = {
        HTTPStatus.UNAUTHORIZED.value: {"WWW-Authenticate": "Bearer"},
        HTTPStatus.TOO_MANY_REQUESTS.value: {"Retry-After": "10"},
    }
    message = str(error).encode(errors="backslashreplace").decode()
    return JSONResponse({"detail": message, "field": error.field}, error.status_code, headers.get(error.status_code))


class RequestGuard:
    """ASGI middleware that refuses other sites' requests, requests without the token, and requests over a limit."""

    def __init__(self, app: ASGIApp, config: AppConfig, require_capacity: Callable[[], None]) -> None:
        self.app, self.config, self.require_capacity = app, config, require_capacity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        response = None
        if scope["type"] == "http":
            try:
                response = self._check_request(Request(scope))
            except RequestError as error:
                response = create_error_response(error)
        await (response or self.app)(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Raise `RequestError`, or return the response that takes the place of the application's, or None."""
        host, path = HOST_PATTERN.fullmatch(request.headers.get("host", "")), request.scope["path"]
        # With DNS rebinding, another site's requests are same-origin. They have its host name, but never the token.
        if host is None or not (self.config.token or is_loopback(host["ipv6"] or host["name"])):
            raise RequestError("the Host header must be localhost or a loopback address", None, HTTPStatus.BAD_REQUEST)
        is_page = request.method == "GET" and path == "/"
        _check_origin(request, host[0], is_page)
        if self.config.token and path not in PUBLIC_PATHS:
            cookie_name = f"acc3d_token_{host['port'] or ''}"  # a browser shares cookies between ports
            if is_page and self._is_token(request.query_params.get("token", "")):
                response = RedirectResponse("/", HTTPStatus.SEE_OTHER)
                response.set_cookie(cookie_name, self.config.token, COOKIE_LIFETIME, httponly=True, samesite="lax")
                return response
            scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
            if not self._is_token(credentials if scheme.lower() == "bearer" else request.cookies.get(cookie_name, "")):
                if is_page:
                    form = (STATIC_DIRECTORY / "token.html").read_bytes()
                    return HTMLResponse(form, HTTPStatus.UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})
                message = "the token is missing or wrong: send the header `Authorization: Bearer TOKEN`"
                raise RequestError(message, None, HTTPStatus.UNAUTHORIZED)
        self._check_limits(request)
        return None

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.strip().encode(errors="replace"), (self.config.token or "").encode())

    def _check_limits(self, request: Request) -> None:
        if int(request.headers.get("content-length", 0)) > self.config.max_upload_bytes:
            message = f"the upload exceeds the limit of {self.config.max_upload_bytes / 1e6:g} MB"
            raise RequestError(message, None, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        if request.method == "POST" and request.scope["path"] == "/api/jobs":
            self.require_capacity()


def _check_origin(request: Request, host: str, is_page: bool) -> None:
    """Raise `RequestError` if a browser sent `request` for another site, unless it follows a link to the page."""
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site", "none")
    is_other_origin = origin is not None and origin.lower() not in (f"http://{host}".lower(), f"https://{host}".lower())
    is_link = is_page and request.headers.get("sec-fetch-dest") == "document"
    if is_other_origin or not (site in ("same-origin", "none") or is_link):
        raise RequestError("requests from other sites are refused", None, HTTPStatus.FORBIDDEN)
