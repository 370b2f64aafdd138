"""Creating our tables in PostgreSQL, finding them, and keeping other roles out of them."""

from webcron.store import StoreError

TABLES = """
    CREATE TABLE IF NOT EXISTS webcron_documents (name text PRIMARY KEY, body bytea NOT NULL);
    CREATE TABLE IF NOT EXISTS webcron_lease (
        id int PRIMARY KEY, holder text NOT NULL, expires timestamptz NOT NULL);
    CREATE TABLE IF NOT EXISTS webcron_history (
        task text, id bigserial, body bytea NOT NULL, PRIMARY KEY (task, id));
    -- Compressing a document at each write would cost more than the write.
    ALTER TABLE webcron_documents ALTER body SET STORAGE EXTERNAL;
"""
# Whoever can write these tables can run commands, and some hosts grant every new table to a public
# role. So only a named role that may do no more than read, as for backups, keeps its grant. A
# trigger refuses writes even after a later grant. Row-level security would make pg_dump fail.
SET_UP = """DO $$ DECLARE item record; grantee oid; BEGIN
    -- At a higher level, we would not see the tables that were made while we waited for the lock.
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    PERFORM pg_advisory_xact_lock(hashtext('webcron'));
    {tables}
    FOR item IN SELECT oid, oid::regclass AS name, relkind, relacl, relowner FROM pg_class
        WHERE relname ~ '^webcron_(documents|lease|history|history_id_seq|queue.*)$'
        AND relkind IN ('r', 'S') AND pg_table_is_visible(oid) AND pg_has_role(relowner, 'USAGE')
        AND relnamespace::regnamespace::text = quote_ident(current_schema())
    LOOP
        FOR grantee IN SELECT DISTINCT acl.grantee FROM aclexplode(item.relacl) AS acl
            WHERE acl.grantee <> item.relowner AND (acl.privilege_type <> 'SELECT'
                OR acl.grantee::regrole::text ~ '^(-|.*anon.*|authenticated)$')
        LOOP
            EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', item.name,
                CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END);
        END LOOP;
        IF item.relkind = 'r' AND NOT EXISTS (
            SELECT FROM pg_trigger WHERE tgrelid = item.oid AND tgname = 'only_owner'
        ) THEN
            CREATE OR REPLACE FUNCTION webcron_only_owner() RETURNS trigger AS $body$ BEGIN
                IF pg_catalog.pg_has_role(relowner, 'USAGE') FROM pg_catalog.pg_class
                    WHERE oid = TG_RELID THEN RETURN NULL;
                END IF;
                RAISE insufficient_privilege USING MESSAGE = 'only its owner may change this table';
            END $body$ LANGUAGE plpgsql SET search_path = pg_catalog;
            EXECUTE format('CREATE TRIGGER only_owner BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE
                ON %s EXECUTE FUNCTION webcron_only_owner()', item.name);
        END IF;
    END LOOP;
END $$"""
# Format 2 had row-level security on. Only such tables are altered, as ALTER waits for all readers.
DISABLE_ROW_SECURITY = """FOR item IN SELECT oid::regclass AS name FROM pg_class
    WHERE relrowsecurity AND relname ~ '^webcron_(documents|lease|history|queue.*)$'
    AND relnamespace::regnamespace::text = quote_ident(current_schema())
    LOOP EXECUTE format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY', item.name); END LOOP;"""
QUEUE_COLUMNS = """SELECT attname::text FROM pg_attribute
    WHERE attrelid = 'webcron_queue'::regclass AND attnum > 0 AND NOT attisdropped"""
LOCATION = """SELECT quote_ident(current_schema()), relnamespace::regnamespace::text,
    row_security_active(oid) FROM pg_class WHERE oid = to_regclass('webcron_documents')"""


def has_table(name: str) -> str:
    """An SQL condition. to_regclass would miss a table that was made during a wait for a lock."""
    return f"""EXISTS (SELECT FROM pg_class WHERE relname = '{name}'
        AND relnamespace::regnamespace::text = quote_ident(current_schema()))"""


def check_location(first_schema: str, our_schema: str, is_hidden: bool) -> None:
    """Takes the row of LOCATION."""
    if first_schema != our_schema:
        raise StoreError(
            f"webcron's tables are in the schema {our_schema}, but the search_path begins with "
            f"{first_schema}, so nothing runs. If they are this site's, put {our_schema} first. If "
            f"they are another site's, set the search_path to {first_schema} alone."
        )
    if is_hidden:
        raise StoreError(
            "Row-level security hides webcron's tables from this role. Connect as their owner."
        )
