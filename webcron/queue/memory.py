"""A queue that lives in this process alone, for tests."""

import sqlite3
import threading
from contextlib import suppress
from typing import Any

from webcron.queue import schema
from webcron.queue.sqlite import TRIGGERS
from webcron.queue.table import Queue


class MemoryDatabase:
    def __init__(self) -> None:
        self._connection = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False
        )
        self._mutex = threading.Lock()
        for statement in (*schema.creation("INTEGER PRIMARY KEY AUTOINCREMENT"), *TRIGGERS):
            self._connection.execute(statement)

    def query(self, sql: str, values: dict[str, object]) -> list[tuple[Any, ...]]:
        with self._mutex:
            return self._connection.execute(sql, values).fetchall()

    def change(self, sql: str, values: dict[str, object], *, durable: bool = True) -> int:
        with self._mutex, suppress(sqlite3.IntegrityError):
            return self._connection.execute(sql.replace("{holds_lock}", "true"), values).rowcount
        return 0

    def is_queue_old(self) -> bool:
        return False

    def sync_queue(self) -> None: ...

    def convert_queue(self) -> None: ...


queues: dict[str, Queue] = {}  # By the path of the tasks file.


def memory_queue(tasks: str) -> Queue:
    return queues.get(tasks) or queues.setdefault(tasks, Queue(MemoryDatabase()))
