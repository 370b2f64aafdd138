"""Where state and history live: a folder, or PostgreSQL."""

from webcron.store.base import Lock, Store, StoreError
from webcron.store.folder import FolderStore

__all__ = ["Lock", "Store", "StoreError", "is_database", "open_store"]


def is_database(location: str) -> bool:
    return location.startswith(("postgres://", "postgresql://"))


def open_store(location: str) -> Store:
    """Does no I/O: a store connects at its first use, and is created at its first write."""
    if not is_database(location):
        return FolderStore(location)
    try:
        from webcron.store.postgres import PostgresStore
    except ImportError:
        raise StoreError(
            "A PostgreSQL store needs psycopg: run `pip install 'psycopg[binary]'`."
        ) from None
    return PostgresStore(location)
