"""The queue's tables and triggers in PostgreSQL."""

from webcron.queue import schema
from webcron.queue.schema import OPEN
from webcron.store.postgres.schema import QUEUE_COLUMNS, has_table
from webcron.store.upgrade import queue as upgrade


def _trigger(name: str, when: str, body: str) -> list[str]:
    return [
        f"""CREATE OR REPLACE FUNCTION webcron_queue_{name}() RETURNS trigger
            AS $body$ BEGIN {body}; RETURN NULL; END $body$ LANGUAGE plpgsql""",
        f"CREATE TRIGGER {name} AFTER {when} EXECUTE FUNCTION webcron_queue_{name}()",
    ]


def _counter(name: str, event: str, *tables: str) -> list[str]:
    """Once for each statement, because many updates of one row in a transaction are slow."""
    rows = " UNION ALL ".join(
        f"""SELECT {1 if table == "NEW" else -1} AS sign, state, serial,
            args_size + value_size AS bytes FROM {table}_rows"""
        for table in tables
    )
    body = f"""DECLARE change record; BEGIN
        SELECT sum(sign * ({OPEN})::int) AS size, sum(sign * bytes) AS bytes,
            sum(sign * serial) <> 0 AS has_new_serial, max(serial) AS serial
        INTO change FROM ({rows}) AS changed;
        IF change.size <> 0 OR change.bytes <> 0 OR change.has_new_serial THEN
            UPDATE webcron_queue_size SET size = size + change.size, bytes = bytes + change.bytes,
                serial = greatest(serial, change.serial);
        END IF; END"""
    names = " ".join(f"{table} TABLE AS {table}_rows" for table in tables)
    return _trigger(name, f"{event} ON webcron_queue REFERENCING {names}", body)


_TRIGGERS = [
    *_counter("added", "INSERT", "NEW"),
    *_counter("removed", "DELETE", "OLD"),
    *_counter("changed", "UPDATE", "NEW", "OLD"),
    *_trigger(
        "ended",
        f"UPDATE ON webcron_queue FOR EACH ROW WHEN ({schema.ATTEMPT_ENDED})",
        schema.ADD_TO_TOTALS,
    ),
]


def _unless(condition: str, statements: list[str]) -> str:
    return f"IF NOT {condition} THEN {'; '.join(statements)}; END IF;"


CREATION = _unless(
    has_table("webcron_queue"),
    [
        *schema.creation("bigserial PRIMARY KEY"),
        # Logical replication forbids updating a table that has neither this nor a primary key.
        "ALTER TABLE webcron_queue_size REPLICA IDENTITY FULL",
        *_TRIGGERS,
    ],
)


def conversion(columns: list[str]) -> str:
    copy = f"webcron_queue_format_{upgrade.format_of(columns)}"
    statements = [
        "LOCK webcron_queue",
        f"DROP TABLE IF EXISTS {copy}",
        f"CREATE TABLE {copy} AS TABLE webcron_queue",
        "DROP FUNCTION IF EXISTS webcron_count_queue CASCADE",
        *(
            f"DROP TRIGGER IF EXISTS {name} ON webcron_queue"
            for name in ("added", "removed", "changed", "ended")
        ),
        *upgrade.conversion(columns, _TRIGGERS),
    ]
    return _unless(f"'task_name' IN ({QUEUE_COLUMNS})", statements)
