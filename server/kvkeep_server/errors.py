"""Gives every error that leaves the server one shape, with a message that names the cause and the remedy."""

import json
import logging
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from kvkeep.errors import (
    ContextError,
    InputError,
    LimitError,
    MissingPolicyError,
    ModelError,
    OtherModelError,
    OverflowingError,
    PolicyError,
    PositionError,
    UnknownPinError,
)
from kvkeep.session.fields import describe_fault
from kvkeep_server.store.base import ConflictError, StoreError

logger = logging.getLogger("kvkeep")
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    429: "rate_limit_error",
}
INPUT_ERRORS: dict[type[InputError], tuple[int, str]] = {
    LimitError: (413, "limit_exceeded"),
    ContextError: (400, "context_length_exceeded"),
    PositionError: (409, "wrong_position"),
    UnknownPinError: (404, "unknown_pin"),
    OtherModelError: (409, "other_model"),
    MissingPolicyError: (409, "missing_policy"),
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    """The body of an error response, in a form that both OpenAI's and Anthropic's clients can read."""

    type: Literal["error"]
    error: ErrorDetail


class ApiError(HTTPException):
    def __init__(self, status: int, code: str, message: str, param: str | None = None, *, retry: bool = False) -> None:
        headers = {"Retry-After": "1"} if retry else {"x-should-retry": "false"}
        super().__init__(status, message, headers | ({"WWW-Authenticate": "Bearer"} if status == 401 else {}))
        self.code, self.param, self.retry = code, param, retry

    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status_code, "server_error" if self.status_code >= 500 else "invalid_request_error")
        detail = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return {"type": "error", "error": detail}

    def response(self) -> Response:
        # Escaped to ASCII, since a message may quote a lone surrogate.
        return Response(json.dumps(self.body()), self.status_code, self.headers, "application/json")


class OverflowApiError(ApiError):
    """The API's form of an `OverflowingError`.

    It has its own class so that the /v1 routes can give it OpenAI's code.
    """


def long_lane_full() -> ApiError:
    return ApiError(429, "queue_full", "too many long prompts are waiting; try again shortly", retry=True)


def as_api_error(error: BaseException) -> ApiError:
    """Convert any error to the one that the client gets. If the server is at fault, log the cause too."""
    if isinstance(error, PolicyError | ModelError | StoreError) and not isinstance(error, ConflictError):
        logger.error("%s", error, exc_info=error.__cause__ if isinstance(error, PolicyError) else None)
    match error:
        case ApiError():
            return error
        case OverflowingError():
            return OverflowApiError(400, "invalid_input", str(error), error.param)
        case InputError():
            return ApiError(*INPUT_ERRORS.get(type(error), (400, "invalid_input")), str(error), error.param)
        case RequestValidationError():
            return _invalid(error)
        case HTTPException():
            converted = ApiError(error.status_code, "http_error", f"{error.detail}; /docs describes the routes")
            converted.headers = error.headers
            return converted
        case PolicyError():
            return ApiError(500, "policy_failed", f"{error}. The session is as it was; use another policy", "policy")
        case ConflictError():
            return ApiError(409, "session_changed", str(error), "session_id")
        case StoreError():
            return ApiError(503, "store_failed", f"{error}. Earlier turns are safe; try again", retry=True)
        case ModelError():
            return ApiError(500, "model_failed", str(error))
    logger.error("unexpected failure", exc_info=error)
    return ApiError(500, "internal_error", "an unexpected failure; the server's log has it under this request's id")


def _invalid(error: RequestValidationError) -> ApiError:
    message, param = describe_fault(error.errors(), skip=1)
    if param is None:
        message = f"the {error.errors()[0]['loc'][0]} must be a JSON object, sent as application/json"
    return ApiError(422, "invalid_input", message, param)


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        failure = as_api_error(error)
        request.state.code = failure.code
        return failure.response()

    for kind in (HTTPException, RequestValidationError, InputError, StoreError, Exception):
        app.add_exception_handler(kind, respond)
