"""Removals by an operator from a store that is in use."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from xferkit.store.directory.directory import RecordDirectory
from xferkit.store.directory.layout import remove
from xferkit.store.directory.ledger import PAUSE
from xferkit.store.directory.room import total_size
from xferkit.store.directory.survey import Survey


class Maintenance(RecordDirectory):
    """It works in short turns on the ledger's lock, so that this host's servers go on saving."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, capacity=0)

    def delete_if(self, name: str, condition: Callable[[], bool]) -> bool:
        with self._ledger.transaction(removing=True) as account:
            if wanted := condition():
                account.change(-(remove(self.path(name)) or 0))
        return wanted

    def trim(self, size: int) -> None:
        """Corrects the ledger, and evicts until the store holds at most `size` bytes."""
        ledger, room = self._ledger, self._room
        with ledger.transaction(fresh=True, removing=True) as account:
            churn = ledger.churn(account)
        survey = Survey(self.root, self._map)
        room.order.learn(survey.step(everything=True), whole_store=True)
        with ledger.transaction(fresh=True, removing=True) as account:
            ledger.settle(account, survey, churn)
        while not room.order.exhausted:
            with ledger.transaction(removing=True) as account:
                # A file that was cut to nothing frees nothing, and must go from an empty store too.
                excess = ledger.stored(account) - size if size else math.inf
                if total_size(room.evict(account, excess)) >= excess:
                    return
            time.sleep(PAUSE)
