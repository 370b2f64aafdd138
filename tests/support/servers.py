"""The servers that webcron talks to, on loopback."""

import os
import pwd
import shutil
import signal
import ssl
import subprocess
import tempfile
from contextlib import suppress
from email import message_from_bytes, policy
from glob import glob
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import psycopg
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.support.harness import children_of, free_port, listens, program, wait_until

DATABASE_PASSWORD = "database-secret-99"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        code = (
            500
            if server.refuse or len(body) > (1024 if url.path == "/small" else 10**9)
            else int(query.get("code", 200))
        )
        if hops := int(query.get("hops", 0)):
            query["to"] = f"/?hops={hops - 1}"
        seen = {"method": self.command, "path": self.path, "headers": self.headers}
        server.requests.append(SimpleNamespace(**seen, body=body, code=code))
        if url.path == "/hang":
            server.closing.wait()
        if url.path == "/slow":
            server.closing.wait(4.5)
        if url.path == "/folder":
            query["to"] = "/folder/"
        with suppress(OSError):
            for interim in query.get("interim", "").split():
                self.wfile.write(f"HTTP/1.1 {interim} Wait\r\nLink: </a.css>\r\n\r\n".encode())
            self.send_response(302 if "to" in query else code)
            self.send_header("Location", query.get("to", ""))
            self.send_header("Content-Type", "text/html" if "html" in query else "text/plain")
            if "cookie" in query:
                self.send_header("Set-Cookie", query["cookie"])
            self.end_headers()
            text = query.get("html", f"you asked for {self.path}")
            self.wfile.write(text.encode(query.get("charset", "utf-8")))
            while url.path == "/trickle" and not server.closing.wait(0.05):
                self.wfile.write(b".")

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


def unprivileged(folder):
    """Options for Popen: these servers refuse to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Postgres:
    def __init__(self, *, fsync=False, max_clients=100):
        self.fsync, self.max_clients = fsync, max_clients

    def __enter__(self):
        initdb = program("initdb", *sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True))
        self.programs = Path(initdb).resolve().parent
        self.folder, self.port = Path(tempfile.mkdtemp()), free_port()
        self.options = {"cwd": self.folder, **unprivileged(self.folder)}
        self.log, self.bouncer, self.databases = self.folder / "log", None, 0
        (self.folder / "password").write_text(DATABASE_PASSWORD)
        arguments = "-D data -U webcron --pwfile password -A password -E UTF8 --no-locale -N"
        subprocess.run(
            [initdb, *arguments.split()], check=True, capture_output=True, **self.options
        )
        self.start()
        return self

    def __exit__(self, *_):
        if self.bouncer:
            self.bouncer.kill()
            self.bouncer.wait()
        self.stop()
        shutil.rmtree(self.folder)

    def _run(self, *command):
        with self.log.open("ab") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, **self.options)

    def start(self):
        arguments = f"-D data -h 127.0.0.1 -p {self.port} -k {self.folder} -c log_connections=on"
        arguments += " -c extra_float_digits=0"  # As on Supabase.
        self.process = self._run(
            self.programs / "postgres", *arguments.split(), f"--fsync={self.fsync}"
        )
        wait_until(self._answers)

    def _answers(self):
        with suppress(psycopg.OperationalError):
            return self.query(self.url("postgres"), "SELECT 1")

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    def pids(self):
        return [self.process.pid, *children_of(self.process.pid)]

    def url(self, database):
        return f"postgres://webcron:{DATABASE_PASSWORD}@127.0.0.1:{self.port}/{database}"

    def query(self, url, sql):
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.description and cursor.fetchall()

    def new_database(self):
        self.databases += 1
        self.query(self.url("postgres"), f"CREATE DATABASE site{self.databases}")
        return self.url(f"site{self.databases}")

    def connections_to(self, url):
        return self.log.read_text().count(f"database={url.rpartition('/')[2]}\n")

    def pooled(self, url):
        """The same database through PgBouncer, in transaction mode."""
        if not self.bouncer:
            pgbouncer, self.bouncer_port = program("pgbouncer"), free_port()
            (self.folder / "users").write_text(f'"webcron" "{DATABASE_PASSWORD}"\n')
            (self.folder / "pool.ini").write_text(
                f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\n"
                f"listen_addr = 127.0.0.1\nlisten_port = {self.bouncer_port}\nunix_socket_dir =\n"
                "auth_type = plain\nauth_file = users\npool_mode = transaction\n"
                "default_pool_size = 2\nserver_round_robin = 1\n"
                f"max_client_conn = {self.max_clients}\n"
            )
            self.bouncer = self._run(pgbouncer, "pool.ini")
            wait_until(lambda: listens(self.bouncer_port))
        return url.replace(f":{self.port}/", f":{self.bouncer_port}/")


class MariaDB:
    """It has the database `shop`, which the user `shop` may use, as on a shared host."""

    def __enter__(self):
        install, server = program("mariadb-install-db"), program("mariadbd")
        self.folder, self.port = Path(tempfile.mkdtemp()), free_port()
        options = {"cwd": self.folder, **unprivileged(self.folder)}
        common = ["--no-defaults", f"--datadir={self.folder}/data", "--innodb-log-file-size=4M"]
        subprocess.run(
            [install, *common, "--skip-test-db"], check=True, capture_output=True, **options
        )
        (self.folder / "init.sql").write_text(
            "CREATE DATABASE shop;\nCREATE TABLE shop.orders (id int);\n"
            f"GRANT ALL ON shop.* TO shop@'127.0.0.1' IDENTIFIED BY '{DATABASE_PASSWORD}';\n"
        )
        arguments = f"--bind-address=127.0.0.1 --port={self.port} --socket={self.folder}/socket "
        arguments += f"--skip-name-resolve --log-error=log --init-file={self.folder}/init.sql"
        self.process = subprocess.Popen([server, *common, *arguments.split()], **options)
        wait_until(lambda: listens(self.port))
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)


class MailServer:
    """It wants a login, and with `tls` "starttls" or "ssl" it has a certificate for 127.0.0.1."""

    def __init__(self, folder, login, password, tls="starttls"):
        self.mails, self.port, self.certificate = [], free_port(), folder / "mail.pem"
        if not self.certificate.exists():
            make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mail "
            make += "-addext subjectAltName=IP:127.0.0.1 -keyout mail.key -out mail.pem"
            subprocess.run(
                [program("openssl"), *make.split()], cwd=folder, check=True, capture_output=True
            )
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self.certificate, folder / "mail.key")

        def check(server, session, envelope, mechanism, given):
            is_right = (given.login, given.password) == (login.encode(), password.encode())
            return AuthResult(success=is_right, handled=False)

        options = {"starttls": {"tls_context": context}, "ssl": {"ssl_context": context}}.get(
            tls, {}
        )
        options |= {
            "authenticator": check,
            "auth_require_tls": tls == "starttls",
            "ready_timeout": 30,
        }
        self._server = Controller(self, "127.0.0.1", self.port, auth_required=True, **options)

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop()
