"""A real PostgreSQL server, on a socket in a folder of its own."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.needs import missing


class Postgres:
    def __enter__(self):
        found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
        initdb = next(filter(None, found), None) or missing("PostgreSQL is not installed")
        self._programs, self._folder = Path(initdb).resolve().parent, tempfile.mkdtemp()
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        self.url = f"postgresql://test:hunter2@/postgres?host={self._folder}"
        self._run("initdb", "--username=test", "--auth=trust", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        if Path(self._folder, "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        self._run("pg_ctl", "start", "--log=log", f"--options=-h '' -k {self._folder}")

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def _run(self, program, *flags):
        command = [self._programs / program, "--pgdata=data", *flags]
        subprocess.run(
            command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL
        )
