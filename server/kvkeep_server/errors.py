"""Gives every error that leaves the server one shape, with a message that names the cause and the remedy."""

import json
import logging
from http import HTTPStatus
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
from kvkeep_server.logs.redaction import SAFE_ERRORS, own_words, traceback_of
from kvkeep_server.logs.request_line import RequestLine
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
        self.reason: str | None = None  # for the log, if more can be said there than the message's `own_words`

    def restated(self, status: int, code: str) -> "ApiError":
        """Return the same error with the status and code that another protocol has for it."""
        error = ApiError(status, code, self.detail, self.param)
        error.reason = self.reason
        return error

    def note_in(self, line: RequestLine) -> None:
        line.code, line.param, line.reason = self.code, self.param, self.reason or own_words(self.detail)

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
    if isinstance(error, ApiError):
        return error
    converted = _converted(error)
    if isinstance(error, SAFE_ERRORS) or (isinstance(error, PolicyError) and not error.__cause__):
        converted.reason = str(error)
    # The traceback is logged as text, so that no handler can show the messages in it.
    if converted.code == "internal_error" or (isinstance(error, PolicyError) and error.__cause__):
        logger.error("%s", traceback_of(error))
    elif converted.status_code >= 500:  # the request's client may have left, and its line then has no error
        logger.error("%s", error)
    return converted


def _converted(error: BaseException) -> ApiError:
    match error:
        case OverflowingError():
            return OverflowApiError(400, "invalid_input", str(error), error.param)
        case InputError():
            return ApiError(*INPUT_ERRORS.get(type(error), (400, "invalid_input")), str(error), error.param)
        case RequestValidationError():
            return _invalid(error)
        case HTTPException():
            converted = ApiError(error.status_code, "http_error", f"{error.detail}; /docs describes the routes")
            converted.headers, converted.reason = error.headers, HTTPStatus(error.status_code).phrase
            return converted
        case PolicyError():
            return ApiError(500, "policy_failed", f"{error}. The session is as it was; use another policy", "policy")
        case ConflictError():
            return ApiError(409, "session_changed", str(error), "session_id")
        case StoreError():
            return ApiError(503, "store_failed", f"{error}. Earlier turns are safe; try again", retry=True)
        case ModelError():
            return ApiError(500, "model_failed", str(error))
    return ApiError(500, "internal_error", "an unexpected failure; the server's log has it under this request's id")


def _invalid(error: RequestValidationError) -> ApiError:
    message, param = describe_fault(error.errors(), skip=1)
    if param is None:
        message = f"the {error.errors()[0]['loc'][0]} must be a JSON object, sent as application/json"
    converted = ApiError(422, "invalid_input", message, param)
    kinds = dict.fromkeys(fault["type"] for fault in error.errors() if fault["loc"][1:2] in ((), (param,)))
    converted.reason = f"failed validation: {', '.join(kinds)}"  # pydantic's names, such as greater_than_equal
    return converted


def handle_errors(app: FastAPI) -> None:
    """Answer the errors that are expected. The gate answers all others."""

    async def respond(request: Request, error: Exception) -> Response:
        failure = as_api_error(error)
        failure.note_in(request.state.line)
        return failure.response()

    for kind in (HTTPException, RequestValidationError, InputError, StoreError):
        app.add_exception_handler(kind, respond)
