"""A real Gitea on a loopback port, in a scratch folder. The program must be on the PATH."""

import getpass
import os
import shutil
import subprocess

import httpx2
import pytest

from tests.support.gateway import eventually, free_port

needs_gitea = pytest.mark.skipif(not shutil.which("gitea"), reason="needs gitea")

SETTINGS = """
RUN_USER = {user}
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
PATH = {folder}/gitea.db
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""


class Gitea:
    def __init__(self, folder):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        (folder / "app.ini").write_text(SETTINGS.format(user=getpass.getuser(), port=port, folder=folder))
        self._command = ["gitea", "--work-path", folder, "--config", folder / "app.ini"]
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder), "USER": getpass.getuser()}
        self.http = httpx2.Client(base_url=f"{self.url}/api/v1", trust_env=False, timeout=30)
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen([*self._command, "web"], env=self._env, stdout=log, stderr=log)
        try:
            eventually(lambda: self._process.poll() is not None or self._answers(), 90)
            assert self._process.poll() is None, (folder / "log").read_text()
        except BaseException:
            self.close()
            raise

    def new_user(self, name):
        """Returns a token of theirs."""
        options = ["--username", name, "--email", f"{name}@example.com", "--must-change-password=false"]
        create = [*self._command, "admin", "user", "create", *options, "--password", "a-long-password"]
        subprocess.run(create, env=self._env, check=True, capture_output=True)
        fields = {"name": "tests", "scopes": ["all"]}
        made = self.http.post(f"/users/{name}/tokens", json=fields, auth=(name, "a-long-password"))
        return made.raise_for_status().json()["sha1"]

    def request(self, token, method, path, body=None):
        return self.http.request(method, path, json=body, headers={"Authorization": f"token {token}"})

    def close(self):
        self.http.close()
        self._process.kill()
        self._process.wait()

    def _answers(self):
        try:
            return self.http.get("/version").is_success
        except httpx2.TransportError:
            return False
