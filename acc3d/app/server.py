"""`acc3d app`: the HTTP server of the page and the API."""

import errno
import logging
import os
import re
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from acc3d.app.config import DEFAULT_MAX_QUEUE_LENGTH, AppConfig
from acc3d.errors import Acc3DError
from acc3d.extras import import_optional_module

logger = logging.getLogger(__name__)

DEFAULT_PORTS = range(7860, 7960)
TOKEN_VARIABLE = "ACC3D_TOKEN"
TOKEN_PATTERN = re.compile(r"[A-Za-z0-9._~+/=-]+")  # a bearer token's characters, by RFC 6750
SHUTDOWN_TIMEOUT = 2  # seconds for open requests to finish


def launch_app(
    *,
    out: str | Path = "outputs",
    model: str | Path | Sequence[str | Path] | None = None,
    adapter: str | None = None,
    backbone: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    fast_decode: bool = False,
    host: str = "127.0.0.1",
    port: int | None = None,
    token: str | None = None,
    max_queue_length: int = DEFAULT_MAX_QUEUE_LENGTH,
) -> None:
    """Serve until interrupted, on `port` or the first free port from 7860, and keep each job in `out`.

    `model` may be several models, of which the first is the default and takes `adapter` and `backbone`. `token`
    defaults to $ACC3D_TOKEN. If there is none and `host` is not a loopback address, a random one is generated.
    """
    if port is not None and not 1 <= port <= 65535:
        raise Acc3DError(f"the port must be from 1 to 65535, not {port}")
    if max_queue_length < 1:
        raise Acc3DError(f"the maximum queue length must be at least 1, not {max_queue_length}")
    for module_name in ("fastapi", "python_multipart", "uvicorn"):
        import_optional_module(module_name, "app")
    models = [model] if isinstance(model, str | Path) else model or []
    config = AppConfig(
        output_directory=Path(out),
        models=[str(each) for each in models],
        adapter=adapter,
        backbone=backbone,
        device=device,
        precision=precision,
        fast_decode=fast_decode,
        token=choose_token(host, token or os.environ.get(TOKEN_VARIABLE)),
        max_queue_length=max_queue_length,
    )
    serve_app(config, host, port)


def choose_token(host: str, token: str | None) -> str | None:
    """Return `token` or, if there is none and other machines can reach `host`, a random one."""
    from acc3d.app.security import is_loopback

    if token and not TOKEN_PATTERN.fullmatch(token):
        raise Acc3DError("the token may contain only ASCII letters, digits and the characters . _ ~ + / = -")
    return token or (None if is_loopback(host) else secrets.token_urlsafe(24))


def serve_app(config: AppConfig, host: str, port: int | None) -> None:
    import uvicorn

    from acc3d.app.api import create_app
    from acc3d.app.service import JobService

    with _open_socket(host, port) as listener, JobService(config) as service:
        server_config = uvicorn.Config(
            create_app(service),
            log_level="warning",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
        )
        url_host = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        query = f"?token={quote(config.token, safe='')}" if config.token else ""
        logger.info("Model: %s", service.runner.model_info["description"])
        logger.info("Jobs are kept in %s", config.output_directory)
        logger.info("Open http://%s:%d/%s in a browser. Ctrl-C stops it.", url_host, listener.getsockname()[1], query)
        uvicorn.Server(server_config).run([listener])


def _open_socket(host: str, port: int | None) -> socket.socket:
    """Listen before the model loads, so that a wrong address fails at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate_port in DEFAULT_PORTS if port is None else [port]:
        try:
            listener = socket.create_server((host, candidate_port), family=family, backlog=512)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                break
        else:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # else small responses wait 40 ms
            return listener
    raise Acc3DError(f"cannot listen on {host}:{port or DEFAULT_PORTS[0]}: choose another --port or --host")
