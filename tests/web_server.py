"""A `flopcast web` of the tests' own, on a free loopback port."""

import http.client
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest


class Server:
    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().strip()
        assert self.url, process.stderr.read()
        self.host = urlsplit(self.url).netloc

    def connection(self):
        return http.client.HTTPConnection(self.host, timeout=300)

    def raw(self, path, body=None, **headers):
        """The status, the headers and the body."""
        headers = {"Content-Type": "application/json"} | {key.replace("_", "-"): each for key, each in headers.items()}
        connection = self.connection()
        try:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()
        finally:
            connection.close()

    def ask(self, path, body=None, **headers):
        status, _, content = self.raw(path, None if body is None else json.dumps(body), **headers)
        return status, json.loads(content)


@contextmanager
def running(*flags, folder=None, **environment):
    """It must also end on Ctrl-C, quietly, and without having logged a fault."""
    for package in ("starlette", "uvicorn", "vl_convert"):
        pytest.importorskip(package)
    with subprocess.Popen(
        [sys.executable, "-m", "flopcast", "web", "--port", "0", "--no-open", *flags],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield Server(process)
            process.send_signal(signal.SIGINT)
            _, log = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, log) == (0, "flopcast is at this address until you press Ctrl-C.\n"), log
