"""A PostgreSQL server of the tests' own, and a pooler for it, on loopback."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path

import psycopg

from tests.support import eventually, program

PASSWORD = "pw-never-logged"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def execute(url, sql):
    """On a new connection. Returns the first statement's rows, if it has any."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


class PostgresServer:
    def __init__(self, *, durable=False, standby_of=None):
        initdb = program("initdb", os.pathsep.join(sorted(glob("/usr/lib/postgresql/*/bin"))[::-1]))
        self._bin = Path(initdb).resolve().parent
        self._folder = Path(tempfile.mkdtemp(prefix="killcord-postgres-"))
        self._schemas = itertools.count()
        self._spare = None
        self.port = free_port()
        self.url = f"postgresql://killcord:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync={'on' if durable else 'off'}"
        (self._folder / "password").write_text(PASSWORD)
        # PostgreSQL refuses to run as root.
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        os.chown(self._folder, self._user.pw_uid, -1)
        if standby_of:
            self._run("pg_basebackup", "-d", standby_of.url, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        else:
            # SCRAM would cost each of thousands of connections 10 ms.
            self._run("initdb", "-U", "killcord", "-A", "md5", "--pwfile=password", "-E", "UTF8", "--no-sync")

    def _run(self, command, *arguments, check=True):
        subprocess.run(
            [self._bin / command, "-D", "data", *arguments],
            cwd=self._folder,
            user=self._user.pw_uid,
            stdout=subprocess.DEVNULL,
            check=check,
        )

    def start(self):
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", self._options)
        return self

    def promote(self):
        self._run("pg_ctl", "promote", "-w")

    def crash(self):
        self._run("pg_ctl", "stop", "-m", "immediate", check=False)

    def signal(self, number):
        """To the server and each of its processes."""
        pid = (self._folder / "data/postmaster.pid").read_text().split()[0]
        os.kill(int(pid), number)
        subprocess.run(["pkill", f"-{int(number)}", "-P", pid], check=True)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        if (self._folder / "data/postmaster.pid").exists():
            self.signal(signal.SIGCONT)
        self.crash()
        shutil.rmtree(self._folder)

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def new_ledger(self):
        """The URL of an empty schema."""
        execute(self.url, f"CREATE SCHEMA {(schema := f's{next(self._schemas)}')}")
        return f"{self.url}?options=-csearch_path%3D{schema}"

    @contextmanager
    def used_ledger(self):
        """Like `new_ledger`, but it may have tables, since making them is slow. Leave them empty."""
        url, self._spare = self._spare or self.new_ledger(), None
        yield url
        self._spare = url

    def new_database(self):
        """The URL of an empty database."""
        execute(self.url, f"CREATE DATABASE {(name := f'd{next(self._schemas)}')}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    @contextmanager
    def pooler(self, url, **settings):
        """The same database's URL through a PgBouncer with these settings."""
        port = free_port()
        (users := self._folder / "users").write_text(f'"killcord" "{PASSWORD}"\n')
        settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
        settings |= {"auth_type": "scram-sha-256", "auth_file": users}
        lines = ["[databases]", f"* = host=127.0.0.1 port={self.port}", "[pgbouncer]"]
        (ini := self._folder / f"{port}.ini").write_text("\n".join(lines + [f"{k} = {v}" for k, v in settings.items()]))

        def listens():
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                return True

        with subprocess.Popen([program("pgbouncer", "/usr/sbin"), "--quiet", ini], user=self._user.pw_uid) as process:
            try:
                eventually(listens)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                process.kill()
