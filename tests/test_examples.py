"""Every job in examples/ runs with the command in its first line."""

import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from flopcast.cli.commands import flopcast

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_example_runs(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = shlex.split(path.read_text().splitlines()[0].rpartition(": flopcast ")[2])
    assert f"examples/{path.name}" in command
    done = CliRunner().invoke(flopcast, command, catch_exceptions=False)
    assert done.exit_code == 0
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert ("DOES NOT FIT" in done.stdout) == (path.stem == "nothing-fits")
