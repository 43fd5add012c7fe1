"""Converts HTTP statuses and stream resets, which proxies send, to gRPC statuses.

The codes are those of gRPC's http-grpc-status-mapping.md and PROTOCOL-HTTP2.md. The C++ client has
the same rules in client/cpp/call_metadata.cc.
"""

from slideaug._errors import Error

# Any other status is UNKNOWN.
HTTP_STATUS_CODES = {
    "400": "INTERNAL",
    "401": "UNAUTHENTICATED",
    "403": "PERMISSION_DENIED",
    "404": "UNIMPLEMENTED",
    **dict.fromkeys(("429", "502", "503", "504"), "UNAVAILABLE"),
}
# Any other HTTP/2 error code is INTERNAL.
RESET_CODES = {7: "UNAVAILABLE", 8: "CANCELLED", 11: "RESOURCE_EXHAUSTED", 12: "PERMISSION_DENIED"}

# nginx cannot send a 413 once the server has accepted a stream, and resets the stream instead. It
# also does so when it loses the server, but then not on this many consecutive attempts.
MAX_RESETS_WITHOUT_RESULT = 5

BODY_SIZE_REMEDY = "remove its request size limit (nginx: client_max_body_size 0)"


class StreamResetError(Error):
    """The stream ended without a gRPC status."""


def create_reset_error(http2_code: int) -> StreamResetError:
    code = RESET_CODES.get(http2_code, "INTERNAL")
    retry_in = None if code == "PERMISSION_DENIED" else 0
    return StreamResetError(f"received RST_STREAM with error code {http2_code}", code, retry_in)


def create_repeated_reset_error(error: StreamResetError) -> Error:
    return Error(
        f"{error} on {MAX_RESETS_WITHOUT_RESULT} consecutive streams that the server had accepted; "
        f"a proxy does this if a request is too large (HTTP status 413); {BODY_SIZE_REMEDY}, and "
        "check its timeouts (nginx: grpc_read_timeout)",
        error.code,
    )


def create_http_error(http_status: str) -> Error:
    code = HTTP_STATUS_CODES.get(http_status, "UNKNOWN")
    message = f"expected a gRPC response; got HTTP status {http_status}"
    if http_status == "413":
        message = f"a proxy rejected the request as too large (HTTP status 413); {BODY_SIZE_REMEDY}"
    return Error(message, code, 0 if code == "UNAVAILABLE" else None)
