"""Load for a rolling restart, through a load balancer that learns of a change only later."""

import asyncio
import collections
import contextlib
import itertools

import aiohttp

_SECONDS_BETWEEN_PROBES = 0.2


class Load:
    """`ask(session, url, number)` makes one request and names its outcome."""

    def __init__(self, proxy_urls, ask):
        self.ready, self.outcomes = [], collections.Counter()
        self._urls, self._ask, self._numbers = proxy_urls, ask, itertools.count()
        self._is_running = True

    @contextlib.asynccontextmanager
    async def running(self, clients):
        async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._probe(session))
            await self.all_ready()
            for _ in range(clients):
                tasks.create_task(self._client(session))
            yield self
            self._is_running = False

    async def all_ready(self):
        while len(self.ready) < len(self._urls):
            await asyncio.sleep(0.02)

    async def more(self, count):
        goal = self.outcomes.total() + count
        while self.outcomes.total() < goal:
            await asyncio.sleep(0.02)

    async def _probe(self, session):
        while self._is_running:
            ready = []
            for url in self._urls:
                with contextlib.suppress(aiohttp.ClientError):
                    async with session.get(f"{url}/health") as reply:
                        ready += [url] * (reply.status == 200)
            self.ready = ready
            await asyncio.sleep(_SECONDS_BETWEEN_PROBES)

    async def _client(self, session):
        while self._is_running:
            number = next(self._numbers)
            url = self.ready[number % len(self.ready)]
            try:
                outcome = await self._ask(session, url, number // len(self._urls))
            except aiohttp.ClientError as error:
                outcome = type(error).__name__
            self.outcomes[outcome] += 1
