"""What the start of an instance's answer says, while the request can still go to another."""

import asyncio
import contextlib
import re

import aiohttp

# A stream has status 200 before any engine has seen it, so its first event may be the error.
_ERROR_EVENT = re.compile(rb'^(?:event: ?(?:error|response\.failed)|data: ?\{"error")', re.M)
_SERVERS_FAULT = re.compile(rb'"code": ?5\d\d|"overloaded_error"|"api_error"|"server_error"')
# Events that hold no output: a comment, and how the chat, Cohere, Anthropic and Responses APIs
# open a stream.
_OPENING_EVENT = re.compile(
    rb'\A:|"delta": ?\{"role": ?"assistant", ?"content": ?""|"type": ?"message-start"'
    rb"|\Aevent: ?(?:message_start|response\.created|response\.in_progress)"
)
_SECONDS_AN_OPENING_IS_HELD = 1.0
_ABORTS = (
    rb'"finish_reason": ?"abort"',
    rb'"object": ?"response".*(?:"status": ?"cancelled"|"output_tokens": ?0\b)',
    # Anthropic's API gives no reason for stopping.
    rb'\A\{[^{]*"type": ?"message"(?!.*"stop_reason": ?")',
    rb'"type": ?"message_delta", ?"delta": ?\{"stop_reason": ?null',
    # Cohere's shows it only by having no output, and does not say whose fault an error is.
    rb'"billed_units": ?\{[^}]*"output_tokens": ?0\b',
    rb'"finish_reason": ?"ERROR"',
)
_ABORTED = [re.compile(pattern) for pattern in _ABORTS]
_CALLED_COMPLETE = (
    re.compile(rb'"object": ?"response".*"status": ?"completed"'),
    re.compile(rb'"finish_reason": ?"COMPLETE"'),
)


def is_stream(reply: aiohttp.ClientResponse) -> bool:
    return reply.content_type == "text/event-stream"


async def read_start(reply: aiohttp.ClientResponse) -> bytes:
    """A whole answer, or a stream as far as its first output if that follows its opening soon."""
    if not is_stream(reply):
        return await reply.read()
    start = await reply.content.readany()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_AN_OPENING_IS_HELD):
            while _only_opens(start) and (more := await reply.content.readany()):
                start += more
    return start


def is_error(reply: aiohttp.ClientResponse, start: bytes) -> bool:
    return reply.status >= 400 or bool(is_stream(reply) and _ERROR_EVENT.search(start))


def has_failed(reply: aiohttp.ClientResponse, start: bytes) -> bool:
    """Whether the answer that starts so is an error for which the instance is to blame."""
    if reply.status >= 500:
        return reply.status != 501  # No instance would have what was asked for.
    error = _ERROR_EVENT.search(start) if is_stream(reply) else None
    return bool(error and _SERVERS_FAULT.search(start, error.start()))


def was_aborted(start: bytes) -> bool:
    """vLLM answers so when it is told to abort or pause, but also when it shuts down."""
    return any(pattern.search(start) for pattern in _ABORTED)


def may_hide_an_abort(start: bytes) -> bool:
    """The Responses and Cohere APIs call an answer complete that was aborted halfway."""
    return any(pattern.search(start) for pattern in _CALLED_COMPLETE)


def _only_opens(start: bytes) -> bool:
    return all(_OPENING_EVENT.search(event) for event in start.split(b"\n\n") if event)
