"""A queue that lives in this process alone: for tests, and as a copy of an unconverted one."""

import sqlite3
import threading
from contextlib import suppress
from typing import Any

from webcron.queue import schema
from webcron.queue.sqlite import TRIGGERS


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

    def queue_columns(self) -> list[str]:
        return ["id", *schema.COLUMNS]

    def sync_queue(self) -> None: ...

    def convert_queue(self) -> None: ...
