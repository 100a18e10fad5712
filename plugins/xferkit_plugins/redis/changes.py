"""Replaces and deletes records so that a command which arrives late undoes nothing.

A command that timed out may still be on its way, and nothing can call it back. So a change takes
two round trips. The first touches no record: it joins the record's *queue* and gets a ticket,
and stores the new value as a *draft*. The second is sent only once the first has been answered. It
renames the draft to the record, or deletes the record, unless a change that joined the queue later
has taken effect already. The server decides that, so it holds between all connectors, with no
clock. The value never passes through a script, which would copy it.

A queue and a draft are keys of their own. They go with the second step, or else they expire.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import redis

from xferkit_plugins.redis.direct import Command

# A queue is a string of tickets, each followed by + while it may take effect and by - once it is
# overtaken. Both scripts start with a DEL, after which a full server lets them write. redis-py may
# send a command twice: the time in a ticket gives a late copy of this script another ticket.
_JOIN = """
local ticket, life = ARGV[1] .. table.concat(redis.call('TIME'), '.') .. ':', ARGV[2]
for _, queue in ipairs(KEYS) do
  local earlier = redis.call('GET', queue) or ''
  redis.call('DEL', queue)
  redis.call('SET', queue, earlier .. ticket .. '+', 'PX', life)
end
return ticket
"""
# Gives a character for each record: 1 if the change is done, 0 if its ticket or draft is gone.
_FINISH = """
local ticket, life, action, done = ARGV[1], ARGV[2], ARGV[3], {}
for at = 1, #KEYS, 3 do
  local record, queue, draft = KEYS[at], KEYS[at + 1], KEYS[at + 2]
  local tickets = redis.call('GET', queue) or ''
  local first, last = tickets:find(ticket, 1, true)
  local outcome = 0
  if first then
    redis.call('DEL', queue)
    local earlier = tickets:sub(1, first - 1)
    if tickets:sub(last + 1, last + 1) == '-' then
      outcome = 1
    elseif action == 'DEL' then
      redis.call('DEL', record)
      outcome = 1
    elseif redis.call('EXISTS', draft) == 1 then
      redis.call('RENAME', draft, record)
      if action == 'PERSIST' then redis.call('PERSIST', record) end
      outcome = 1
    end
    if outcome == 1 then earlier = earlier:gsub('%+', '-') end
    local others = earlier .. tickets:sub(last + 2)
    if others ~= '' then redis.call('SET', queue, others, 'PX', life) end
  end
  redis.call('DEL', draft)
  done[#done + 1] = outcome
end
return table.concat(done)
"""
_DONE = ord("1")
_LIFE_MS = "60000"
_ATTEMPTS = 4
# Other clients wait while a script runs.
_RECORDS_PER_SCRIPT = 256


def queue_of(prefix: str, key: str) -> str:
    """The braces put it in the record's slot of a cluster, and the prefix under the same rules."""
    return f"{prefix}{{{key}}}:queue"


class RedisChanges:
    """`send` takes one round trip, and gives a reply or an exception for each command. Its second
    argument has a record's key for each, which says where the command goes."""

    def __init__(
        self,
        send: Callable[[Sequence[Command], Sequence[str]], list[Any]],
        prefix: str,
        in_cluster: bool,
    ) -> None:
        self._send, self._prefix = send, prefix
        # In a cluster a script may have the keys of one slot only.
        self._per_script = 1 if in_cluster else _RECORDS_PER_SCRIPT

    def apply(
        self, keys: Sequence[str], values: Sequence[memoryview] | None, ttl_ms: str | None
    ) -> list[Exception | None]:
        """Stores the values, or with None deletes the keys. Gives None for each success."""
        results: dict[str, Exception | None] = {}
        todo: dict[str, memoryview | None] = dict.fromkeys(keys)
        if values is not None:
            todo.update(zip(keys, values, strict=True))
        action = "DEL" if values is None else "KEEPTTL" if ttl_ms else "PERSIST"
        for _ in range(_ATTEMPTS):
            results |= self._attempt(todo, action, ttl_ms or _LIFE_MS)
            todo = {key: value for key, value in todo.items() if key not in results}
            if not todo:
                break
        evicted = redis.ResponseError("at its maxmemory it evicts a change before that is complete")
        return [results.get(key, evicted) for key in keys]

    def _attempt(
        self, values: dict[str, memoryview | None], action: str, life: str
    ) -> dict[str, Exception | None]:
        """Leaves out the keys whose queue or draft the server has lost between the two steps."""
        token = secrets.token_hex(12)
        queues = {key: queue_of(self._prefix, key) for key in values}
        drafts = {key: f"{queue}:{token}" for key, queue in queues.items()}
        stored = [key for key, value in values.items() if value is not None]
        groups = self._groups(list(values))

        commands: list[Command] = [("SET", drafts[key], values[key], "PX", life) for key in stored]
        for group in groups:
            commands.append(("EVAL", _JOIN, str(len(group)), *map(queues.get, group), token, life))
        replies = self._send(commands, stored + [group[0] for group in groups])
        results: dict[str, Exception | None] = {}
        joined: list[tuple[list[str], bytes]] = []
        for group, reply in zip(groups, replies[len(stored) :], strict=True):
            if isinstance(reply, Exception):
                results |= dict.fromkeys(group, reply)
            else:
                joined.append((group, reply))
        for key, reply in zip(stored, replies, strict=False):
            if isinstance(reply, Exception):
                results[key] = reply

        # A key whose draft was refused goes too, so that it leaves its queue.
        commands = []
        for group, ticket in joined:
            used = [name for key in group for name in (key, queues[key], drafts[key])]
            commands.append(("EVAL", _FINISH, str(len(used)), *used, ticket, life, action))
        replies = self._send(commands, [group[0] for group, _ in joined])
        for (group, _), reply in zip(joined, replies, strict=True):
            for index, key in enumerate(group):
                if isinstance(reply, Exception):
                    results.setdefault(key, reply)
                elif reply[index] == _DONE:
                    results[key] = None
        if abandoned := [key for key in stored if results.get(key)]:
            self._send([("DEL", drafts[key]) for key in abandoned], abandoned)
        return results

    def _groups(self, keys: list[str]) -> list[list[str]]:
        return [keys[at : at + self._per_script] for at in range(0, len(keys), self._per_script)]
