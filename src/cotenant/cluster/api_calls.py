"""How a call to the Kubernetes API is sent, repeated, and turned into one of our errors."""

import json
from collections.abc import Callable
from functools import cached_property
from http import HTTPStatus
from typing import Any

from kubernetes import client
from pydantic import ValidationError
from urllib3.exceptions import HTTPError

from cotenant.cluster.pod_base import Manifest
from cotenant.cluster.private_values import PrivateValues
from cotenant.errors import CotenantError, CutOffError
from cotenant.patience import patiently

CALL_LIMIT_S = 30
REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)
_OUTAGES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class ConflictError(CotenantError):
    """Someone else created or changed the object first."""


class UnreachableError(CutOffError):
    """The API server does not answer."""


class RefusedError(CotenantError):
    """RBAC, an admission policy or the object's schema stands in the way."""


class ApiCalls:
    def __init__(
        self,
        connect: Callable[[], Any],
        patience_s: float = 0,
        private: PrivateValues | None = None,
    ) -> None:
        """`connect` makes a new `ApiClient`. Calls outlast an outage of up to `patience_s`."""
        self._connect, self.private = connect, private or PrivateValues()
        self._send = patiently(send_once, UnreachableError, patience_s)

    @cached_property
    def _client(self) -> Any:
        return self._connect()

    @cached_property
    def _core(self) -> Any:
        return client.CoreV1Api(self._client)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Manifest:
        try:
            found: Manifest = self._client.sanitize_for_serialization(
                self._send(method, *args, **kwargs, _request_timeout=CALL_LIMIT_S)
            )
        except client.ApiException as error:
            if error.status == HTTPStatus.CONFLICT:
                raise ConflictError(str(error.body)) from error
            if error.status in REFUSALS:
                raise RefusedError(self.private.conceal_text(message_of(error))) from None
            raise
        except ValidationError as error:  # The client checks types before it sends.
            problem = error.errors()[0]
            raise RefusedError(
                f"{'.'.join(map(str, problem['loc'][1:]))}: {problem['msg']}"
            ) from None
        return found

    def _find(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Manifest | None:
        try:
            return self._call(method, *args, **kwargs)
        except client.ApiException as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise


def send_once(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except HTTPError as error:
        cause = getattr(error, "reason", error)
        raise UnreachableError(f"Cannot reach the Kubernetes API: {cause}") from error
    except client.ApiException as error:
        # A websocket that could not be opened has the status 0, and so has one that was refused.
        unopened = error.status == 0 and "Handshake status" not in str(error.reason)
        if unopened or error.status in _OUTAGES:
            raise UnreachableError(f"The Kubernetes API fails: {message_of(error)}") from error
        raise


def message_of(error: Any) -> str:
    try:
        message = str(json.loads(error.body)["message"])
    except (ValueError, KeyError, TypeError):
        message = f"{error.status} {error.reason}"
    lacks_right = " cannot " in message and error.status == HTTPStatus.FORBIDDEN
    return (
        f"{message} (`cotenant rbac` prints the rights that a run needs)"
        if lacks_right
        else message
    )
