"""A program that says which namespaces are among a sample of each tier's records.

A vLLM instance runs it as it starts, with its config as JSON on standard input, since that may hold
a password. It prints a JSON list, with a tier, a model's name and a namespace's fields in each row.
As a process of its own it takes nothing from the engine's GIL, and a tier that hangs ends with it.
"""

import contextlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from xferkit.store.tag import Tag
from xferkit.tools.cache.owners import owners
from xferkit.tools.cache.tiers import open_tiers
from xferkit.tools.trial import one_tier

# Names are hashes, so the records that a tier lists first are a fair sample. This many include a
# namespace that has a thousandth of the records, 98 times in 100.
_RECORDS = 4000
_BATCH = 250
_SECONDS = 10.0

Row = tuple[str, str, str, str, str, str]


def _sample(config: Mapping[str, Any], name: str, rows: set[Row]) -> None:
    with open_tiers([one_tier(config, name)], changing=False) as ((tier,), _):
        # Host memory lists its records by place, and is quick enough to be read whole.
        left = math.inf if tier.local else _RECORDS
        for page in tier.storage.pages() if tier.storage else ():
            for at in range(0, len(page), _BATCH):
                batch = page[at : at + _BATCH]
                for tag, namespace in {owner for _, owner in owners(tier.storage, batch)}:
                    if namespace:
                        model = tag.model if isinstance(tag, Tag) else ""
                        cache, label, own_name, fingerprint = namespace
                        rows.add((name, model, cache, label, own_name, fingerprint.hex()))
                if (left := left - len(batch)) <= 0:
                    return


def main() -> None:
    """A tier that fails or is late gives what it had found by then."""
    given = json.load(sys.stdin)
    rows = set[Row]()
    threads = [
        threading.Thread(target=_sample, args=(given["config"], name, rows), daemon=True)
        for name in given["tiers"]
    ]
    deadline = time.monotonic() + _SECONDS
    with contextlib.redirect_stdout(sys.stderr):  # A plugin may print.
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        print(json.dumps(sorted(rows.copy())), file=sys.__stdout__, flush=True)
        os._exit(0)  # A thread may be stuck in a plugin.


if __name__ == "__main__":
    main()
