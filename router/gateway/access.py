"""Who may use the model, and who may change the cluster."""

import hashlib
import hmac
from collections.abc import Iterable
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from router.gateway.errors import ApiError
from router.gateway.settings import GatewaySettings, is_loopback

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class _Keys:
    """Compares digests, and always all of them, so that timing shows neither a key's text nor its length."""

    def __init__(self, keys: Iterable[SecretStr]) -> None:
        self._digests = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def admit(self, bearer: HTTPAuthorizationCredentials | None) -> bool:
        if bearer is None:
            return False
        offered = hashlib.sha256(bearer.credentials.encode()).digest()
        return sum(hmac.compare_digest(offered, digest) for digest in self._digests) > 0


class Access:
    """Two FastAPI dependencies. They run before the body is read."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._api_keys = _Keys(settings.api_keys)
        self._admin_key = _Keys([] if settings.admin_key is None else [settings.admin_key])

    async def client(self, bearer: Bearer) -> None:
        if self._api_keys and not (self._api_keys.admit(bearer) | self._admin_key.admit(bearer)):
            raise _unauthorized("a valid API key")

    async def admin(self, request: Request, bearer: Bearer) -> None:
        if self._admin_key.admit(bearer):
            return
        if self._admin_key:
            if self._api_keys.admit(bearer):
                raise _forbidden("Changing the cluster takes the admin key, not an API key.")
            raise _unauthorized("the admin key")
        if self._api_keys:
            raise _forbidden(
                "This cluster has API keys, so changing it takes gateway.admin_key, which is not set."
            )
        if not _from_local_program(request):
            raise _forbidden(
                "Without gateway.admin_key the cluster can be changed only from its own machine, "
                "through a loopback address, and not from a web page."
            )


def _from_local_program(request: Request) -> bool:
    """A browser is local too. It sends `Origin` with every POST, and under DNS rebinding a foreign `Host`."""
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return (
        request.client is not None
        and is_loopback(request.client.host)
        and is_loopback(name)
        and "origin" not in request.headers
        and "sec-fetch-site" not in request.headers
    )


def _unauthorized(key: str) -> ApiError:
    message = f"Send {key} in the header 'Authorization: Bearer KEY'."
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _forbidden(message: str) -> ApiError:
    return ApiError(403, message, code="admin_key_required")
