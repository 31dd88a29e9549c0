"""The gateway as an ASGI application."""

from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from router.backend import Backend
from router.gateway.access import Access
from router.gateway.cluster_routes import cluster_routes
from router.gateway.errors import ApiError, ErrorResponse
from router.gateway.openai_routes import body_schemas, openai_routes
from router.gateway.settings import GatewaySettings
from router.gateway.vocabulary import Vocabulary


class _Gateway(FastAPI):
    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["components"]["schemas"].update(body_schemas())
        return schema


def create_app(
    backend: Backend, vocabulary: Vocabulary, model_name: str, context_tokens: int, settings: GatewaySettings
) -> FastAPI:
    """`context_tokens` bounds prompt and answer together. Serve the result with `server.server_config`."""
    app = _Gateway(
        title="Baton",
        version="1",
        # FastAPI's documentation pages load scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        # Nothing leaves the machine because of an OpenTelemetry set-up that was meant for something else.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redirect_slashes=False,
        responses={"default": {"model": ErrorResponse, "description": "An error"}},
        exception_handlers=dict.fromkeys(
            [ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception], _on_error
        ),
    )
    access = Access(settings)
    app.include_router(
        openai_routes(backend, vocabulary, model_name, context_tokens, settings),
        dependencies=[Depends(access.client)],
    )
    app.include_router(cluster_routes(backend, access))
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            return ApiError(error.status_code, message, headers=error.headers).response()
        case RequestValidationError():
            fault = error.errors()[0]
            name = fault["loc"][-1]
            return ApiError(400, f"{name}: {fault['msg']}.", param=name, code="invalid_value").response()
        case ClientDisconnect():
            return ApiError(400, "The client hung up.").response()
        case _:
            return ApiError(500, "Internal error. The server's log has the cause.").response()
