import re

from xferkit import config_file, options, values
from xferkit.contracts.push import MAX_MESSAGE_BYTES
from xferkit.push import listener, machine, messages, receiver, wire
from xferkit.store import record
from xferkit.units import show_size

SIZES = [
    ("A file", config_file.MAX_FILE_BYTES),
    ("A size", options._MAX_SIZE),
    ("Size", record.MAX_VALUE_BYTES),
    ("Size", messages.MAX_VALUE_BYTES),
    ("Header", record.HEADER_BYTES),
    ("Payload", record.PART_BYTES),
    ("A control message", MAX_MESSAGE_BYTES),
    ("A chunk", messages.MAX_CHUNK_BYTES),
]
COUNTS = [
    ("A time", options._MAX_SECONDS),
    ("Dimensions", values.MAX_DIMENSIONS),
    ("A push's id", messages.MAX_ID_BYTES),
    ("Requests, notices", messages.MAX_BATCH),
    ("The text of a refusal", messages.MAX_REASON),
    ("Reordering", wire._REORDERING),
    ("Open transfers", receiver.MAX_ENTRIES),
    ("Senders known", listener._MAX_SESSIONS),
    ("Ended pushes", machine.MAX_TOMBSTONES),
]


def test_the_manual_states_the_limits_that_the_code_has(pytestconfig):
    rows = (pytestconfig.rootpath / "docs/limits.md").read_text().splitlines()
    stated = [(what, show_size(size).replace(".0", "")) for what, size in SIZES]
    for what, limit in stated + [(what, f"{count:,}") for what, count in COUNTS]:
        [row] = [row for row in rows if row.startswith(f"| {what}")]
        assert re.search(rf" {limit}[ ,.]", row), row
