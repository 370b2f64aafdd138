"""`run.state` and `run.shared`: JSON text in documents of their own, written only on a change."""

import json

from webcron.store.base import Store, file_name_for
from webcron.store.history import History

PREFIX = "user-state/"
MAX_SIZE = 64 * 1024


def to_json(value: object) -> str:
    return json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))


def check_json(value: object) -> str:
    """As JSON, or a ValueError if reading that back would give something else."""
    try:
        text = to_json(value)
        text.encode()
        _require_text_keys(value)
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None
    return text


def _require_text_keys(value: object) -> None:
    """JSON would turn the key 7 into "7", and the next run would not find it."""
    if isinstance(value, dict):
        if others := [key for key in list(value) if not isinstance(key, str)]:
            raise TypeError(f"the key {others[0]!r} must be text")
        value = list(value.values())  # Copies, because another thread may change the dict.
    for item in value if isinstance(value, list | tuple) else ():
        if isinstance(item, dict | list | tuple):
            _require_text_keys(item)


def check_size(label: str, text: str) -> str:
    if (size := len(text.encode())) > MAX_SIZE:
        raise ValueError(
            f"{label} is too large, so the last saved state stays: {size:,} bytes, "
            "and the limit is 64 KB. Keep large data in a file or a database"
        )
    return text


class UserState:
    """The task None stands for `run.shared`."""

    def __init__(self, store: Store, store_id: str) -> None:
        # With the store's id in each name, a restore switches all documents at once.
        self._store, self._prefix = store, f"{PREFIX}{store_id}-"

    def _name(self, task: str | None) -> str:
        return f"{self._prefix}{'shared' if task is None else file_name_for(task)}.json"

    def read(self, task: str | None) -> str:
        return (self._store.read(self._name(task)) or b"{}").decode(errors="replace")

    def write(self, task: str | None, text: str) -> None:
        self._store.write(self._name(task), [text.encode()])

    def merge_shared(self, changed: str, removed: list[str]) -> None:
        """By key, so that tasks which run side by side keep each other's values."""

        def merge(old: bytes | None) -> bytes:
            values = json.loads(old or b"{}") | json.loads(changed)
            kept = {key: value for key, value in values.items() if key not in removed}
            return check_size("run.shared", to_json(kept)).encode()

        self._store.update(self._name(None), merge, durable=True)

    def delete(self, task: str) -> None:
        self._store.delete(self._name(task))

    def delete_stale(self) -> None:
        """Delete the documents of earlier store ids."""
        for name in self._store.list_documents(PREFIX):
            if not name.startswith(self._prefix):
                self._store.delete(name)


def delete_task_data(store: Store, store_id: str, task: str) -> None:
    History(store, store_id).delete(task)
    UserState(store, store_id).delete(task)
