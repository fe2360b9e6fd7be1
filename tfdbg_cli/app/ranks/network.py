"""Carries the board's posts between machines, through the key-value store that the job's ranks already share.

Each rank writes only its own keys, named KIND/RANK. Anyone who can reach the store can write there too, so a post is
only ever JSON that is shown or that holds the job, and never a command.
"""

import json
import os
import socket
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from tfdbg_cli.core.collective import Store
from tfdbg_cli.service.hidden_threads import start_hidden_thread

SHARED_KINDS = ("state", "edge", "paused", "claim", "turn", "step", "answer", "left")
CHECK_SECONDS = 0.25  # how often a rank looks for news while nothing else asks the store
WAIT_SECONDS = 5  # how long the store gets to answer, and the other ranks to notice news

_POLL_SECONDS = 0.02
_STARTING_AGAIN = "starting again"


class Post(NamedTuple):
    content: Any
    time: float
    host: str
    pid: int


class Network:
    """One rank's connection. If the store fails or stalls, the job goes on, and reads return what was last heard.

    Only a thread of its own calls the store, because a call to a frozen machine never returns.
    """

    def __init__(self, store: Store, since: float, on_pause: Callable[[], object]) -> None:
        """A post from before `since` belongs to an earlier attempt. `on_pause` is called once any rank has paused."""
        self.rank = store.rank
        self.is_open = True
        self._store: Store | None = store
        self._since, self._on_pause = since, on_pause
        self._world_size = store.world_size
        self._work: SimpleQueue[tuple[Callable[[Store], object], Future[object]]] = SimpleQueue()
        self._overdue: Future[object] | None = None
        self._joined: list[int] = []  # a rank is listed once for each attempt at the job
        self._heard: dict[str, dict[int, Post]] = {kind: {} for kind in SHARED_KINDS}
        self._versions: dict[str, int] = {}
        self._has_heard_of_pause = False
        start_hidden_thread(self._serve)

    def join(self, posts: dict[str, object]) -> None:
        def join(store: Store) -> None:
            for kind in SHARED_KINDS:  # reading a key that is missing would block
                self._write(store, kind, None)
            store.append("ranks", f"{self.rank} ")
            for kind in posts.keys() & SHARED_KINDS:
                self._write(store, kind, posts[kind])

        self._call(join)

    def post(self, kind: str, content: object) -> None:
        """None withdraws the post. A state is sent twice a second, so nothing waits for that."""
        self._call(lambda store: self._write(store, kind, content), waits=kind != "state")

    def posts(self, kind: str, ranks: Collection[int] | None = None) -> dict[int, Post]:
        """By rank. `ranks` saves reading the states of the others."""
        self._call(lambda store: self._read(store, kind, ranks))
        return {rank: post for rank, post in self._heard[kind].items() if ranks is None or rank in ranks}

    def is_first_to_ask(self, name: str) -> bool:
        """True for just one of the ranks that ask with this name, and for any rank that cannot reach the store."""
        return self._call(lambda store: store.add(f"first/{len(self._joined)}/{name}", 1)) in (1, None)

    def wait_for_all(self, kind: str) -> None:
        """Wait a few seconds at most, until every rank has made this post or has left."""
        self._call(lambda store: self._wait_for_all(store, kind), seconds=2 * WAIT_SECONDS)

    def leave(self, reason: str) -> None:
        self._call(lambda store: self._leave(store, reason), seconds=2 * WAIT_SECONDS)

    def leave_for_new_store(self) -> None:
        """The program is about to make a new store on the same port, so every rank must let go of this one."""
        self.leave(_STARTING_AGAIN)
        if self.rank:
            time.sleep(6 * CHECK_SECONDS)  # rank 0 cannot tell us that it has closed the store

    def _call(self, work: Callable[[Store], object], waits: bool = True, seconds: float = WAIT_SECONDS) -> object:
        """The work's result, or None if the store is gone or late."""
        if not self.is_open or (self._overdue and not self._overdue.done()):
            return None
        result: Future[object] = Future()
        self._work.put((work, result))
        try:
            return result.result(seconds) if waits else None
        except TimeoutError:
            self._overdue = result
            return None

    def _serve(self) -> None:
        next_check = 0.0
        while self.is_open:
            if time.monotonic() >= next_check:
                next_check = time.monotonic() + CHECK_SECONDS
                self._attempt(self._check_for_news)
            with suppress(Empty):
                work, result = self._work.get(timeout=CHECK_SECONDS)
                result.set_result(self._attempt(work))
        while not self._work.empty():
            self._work.get()[1].set_result(None)

    def _attempt(self, work: Callable[[Store], object]) -> object:
        try:
            return work(self._store) if self._store else None
        except Exception:  # the store's machine has gone
            self.is_open = False
            return None
        finally:
            if not self.is_open:
                self._store = None

    def _check_for_news(self, store: Store) -> None:
        if self.rank not in self._members(store):
            return
        if not self._has_heard_of_pause and self._read(store, "paused"):
            self._has_heard_of_pause = True
            self._on_pause()
            self._write(store, "paused", True)
        left = self._read(store, "left")
        if 0 in left or any(post.content == _STARTING_AGAIN for post in left.values()):
            for kind in SHARED_KINDS:
                self._read(store, kind)
            self._leave(store, "store closing")

    def _leave(self, store: Store, reason: str) -> None:
        self._write(store, "left", reason)
        if self.rank == 0:  # the store may end with it, and torch prints a stack trace for each call that then fails
            self._wait_for_all(store, "left")
        self.is_open = False

    def _wait_for_all(self, store: Store, kind: str) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while self._members(store) - {*self._read(store, kind), *self._read(store, "left")}:
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)

    def _members(self, store: Store) -> set[int]:
        """The ranks that have joined. One that does not run under tfdbg never will."""
        if len(set(self._joined)) < self._world_size:
            store.append("ranks", "")
            self._joined = list(map(int, store.get_many(["ranks"])[0].split()))
        return {rank for rank in self._joined if rank < self._world_size}

    def _write(self, store: Store, kind: str, content: object) -> None:
        store.set(f"{kind}/{self.rank}", json.dumps(Post(content, time.time(), socket.gethostname(), os.getpid())))
        if kind != "state":
            store.add(f"version/{kind}", 1)

    def _read(self, store: Store, kind: str, ranks: Collection[int] | None = None) -> dict[int, Post]:
        """Posts other than states seldom change, so a counter says whether they need to be fetched again."""
        if kind != "state":
            version = store.add(f"version/{kind}", 0)
            if version == self._versions.get(kind, 0):
                return self._heard[kind]
            self._versions[kind] = version
        members = self._members(store)
        if kind == "state" and ranks is not None:
            members &= set(ranks)
        heard = {rank: post for rank, post in self._heard[kind].items() if rank not in members}
        for rank, text in zip(members, store.get_many([f"{kind}/{rank}" for rank in members]), strict=True):
            post = Post(*json.loads(text))
            if post.content is not None and post.time >= self._since:
                heard[rank] = post
        self._heard[kind] = heard
        return heard
