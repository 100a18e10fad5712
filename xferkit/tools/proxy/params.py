"""A client's transfer parameters. It may limit its own request, but it may not arrange a hand-off.

vLLM takes them at the top of a body, in `vllm_xargs` and in `sampling_params.extra_args`. Values
stay as the client wrote them, so that an instance judges them as it would without the proxy.
"""

import json

import msgspec

Fields = dict[str, msgspec.Raw]

KV, _EC = "kv_transfer_params", "ec_transfer_params"
# The tables of a body that may hold parameters, each with such tables of its own.
_Places = dict[str, "_Places"]
_PLACES: _Places = {"vllm_xargs": {}, "sampling_params": {"extra_args": {}}}
_HANDOFF_PREFIXES = ("do_remote_", "remote_", "transfer_id")
# Together these make an instance push encoder outputs. A consumer's parameters only name outputs
# that an encoder has pushed already, and a router in front of the proxy needs them to arrive.
_EC_DESTINATION, _EC_ITEMS = "consumer_zmq", "ec_items"

_decoder = msgspec.json.Decoder(Fields)


class BadBody(Exception):
    """Its text is for the client."""


def fields_of(data: bytes | msgspec.Raw) -> Fields | None:
    """None if vLLM would not read it as a JSON object either."""
    try:
        return _decoder.decode(data)
    except (ValueError, RecursionError, msgspec.DecodeError):
        pass
    # vLLM takes more than strict JSON, such as -Infinity as a bias.
    try:
        fields = json.loads(bytes(data)).items()
        return {key.encode().decode(): msgspec.Raw(json.dumps(one).encode()) for key, one in fields}
    except (RecursionError, UnicodeEncodeError):
        raise BadBody("the body is nested too deeply, or has a key that is not text.") from None
    except (ValueError, AttributeError):
        return None


def text_field(data: bytes, key: str) -> str | None:
    """None unless `data` is a JSON object with a string under that key."""
    try:
        return msgspec.json.decode((fields_of(data) or {})[key], type=str)
    except (KeyError, ValueError, msgspec.DecodeError, BadBody):
        return None


def remove_handoff(fields: Fields, places: _Places = _PLACES) -> Fields:
    """Removes the fields of a hand-off wherever they stand. Gives the other KV parameters."""
    kept: Fields = {}
    for key, inner_places in places.items():
        if key in fields and (inner := fields_of(fields[key])):
            before = dict(inner)
            kept |= remove_handoff(inner, inner_places)
            if inner != before:
                fields[key] = _raw(inner)
    if given := _parameters(fields, KV):
        own = {key: one for key, one in given.items() if not key.startswith(_HANDOFF_PREFIXES)}
        fields[KV] = _raw(own)
        kept |= own
    if _EC_DESTINATION in (given := _parameters(fields, _EC)):
        given.pop(_EC_ITEMS, None)
        del given[_EC_DESTINATION]
        fields[_EC] = _raw(given)
    return kept


def without_handoff(data: bytes) -> bytes:
    """For a route that is not split. A body with no parameters stays as it is."""
    if not (fields := fields_of(data)):
        return data
    before = dict(fields)
    remove_handoff(fields)
    return data if fields == before else msgspec.json.encode(fields)


def _parameters(fields: Fields, key: str) -> Fields:
    if key not in fields or bytes(fields[key]) == b"null":
        return {}
    # Dropping them could store a prompt whose client has asked for the opposite.
    if (given := fields_of(fields[key])) is None:
        raise BadBody(f"{key} must be a JSON object.")
    return given


def _raw(fields: Fields) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(fields or None))
