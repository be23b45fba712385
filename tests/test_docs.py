"""The README and the docs stay true: their commands run and print what is shown, and their links lead somewhere.

A page's `sh` and `python` blocks run in order, in a folder that holds a copy of examples/. A `console` block is for
what is slow or needs something from outside, and a line that starts with the virtual environment is set-up. A `text`
block is an excerpt of what the block before it prints (of several commands, the first), with `...` for omitted lines.

`python tests/test_docs.py PAGE...` writes those pages' stale excerpts again.
"""

import re
import shlex
import shutil
import sys
from contextlib import chdir, redirect_stdout
from difflib import get_close_matches
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from click.testing import CliRunner

from flopcast.cli.commands import flopcast

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NEEDS = {"trace_torch": "torch", "trace_jax": "jax", "flopcast trace": "torch", "transformers": "transformers"}
TIMING = re.compile(r"in [\d.]+ s(?=\))")
GAP = re.compile(r"^ *\.\.\.\n", re.MULTILINE)


def outputs_of(script):
    for line in script.replace("\\\n", " ").splitlines():
        if words := shlex.split(line.rpartition("&& ")[2].removeprefix(".venv/bin/"), comments=True):
            if words[0] == "flopcast":
                done = CliRunner().invoke(flopcast, words[1:], catch_exceptions=False)
                assert done.exit_code == 0, f"{line}\n{done.output}"
                assert done.stdout or "-o" in words, line
                yield done.stdout + done.stderr
            else:
                assert ".venv/" in line, f"not a command that this test can run: {line}"


def shows(excerpt, output):
    excerpt, output = (TIMING.sub("", text) for text in (excerpt, output))
    return re.search("^" + "(?:.*\n)*?".join(map(re.escape, GAP.split(excerpt))), output, re.MULTILINE)


def blocks_of(page):
    blocks = [(kind, text) for kind, text in BLOCK.findall(page.read_text()) if kind in ("sh", "python", "text")]
    if page.stem == "README":
        blocks += [("sh", command) for command in re.findall(r"\| `(flopcast (?!web|trace).*)` \|", page.read_text())]
    return blocks


def stale_excerpts(page):
    """Runs a page's blocks. Gives each excerpt that is not printed, with what is."""
    names, outputs, stale = {"__name__": "docs"}, [], []
    with TemporaryDirectory() as folder, chdir(folder):
        shutil.copytree(ROOT / "examples", "examples")
        for kind, text in blocks_of(page):
            if kind == "python":
                with redirect_stdout(StringIO()) as printed:
                    exec(compile(text, page.name, "exec"), names)
                outputs = [printed.getvalue()]
            elif kind == "sh":
                outputs = list(outputs_of(text))
            else:
                assert outputs, f"no command comes before this output:\n{text}"
                if not shows(text, outputs[0]):
                    stale.append((text, outputs[0]))
    return stale


def refreshed(excerpt, output):
    """Each piece of the excerpt becomes the lines of the output that are most like it."""
    lines = output.splitlines(keepends=True)
    for piece in filter(None, GAP.split(excerpt)):
        windows = ["".join(lines[start : start + piece.count("\n")]) for start in range(len(lines))]
        excerpt = excerpt.replace(piece, get_close_matches(piece, windows, n=1, cutoff=0)[0])
    return excerpt


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.stem, marks=() if page.stem == "README" else pytest.mark.slow) for page in PAGES],
)
def test_the_commands_and_the_python_run(page):
    for package in {package for word, package in NEEDS.items() if any(word in text for _, text in blocks_of(page))}:
        pytest.importorskip(package)
    for excerpt, output in stale_excerpts(page):
        pytest.fail(f"the page shows:\n{excerpt}\nbut the command prints:\n{output}")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_page_is_linked_from_the_readme():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_architecture_page_names_files_and_types_that_exist():
    names = re.findall(r"`([^` ]+)`", (ROOT / "docs/architecture.md").read_text())
    files = [path for folder in ("src", "tests", "scripts") for path in (ROOT / folder).rglob("*")]
    paths = [name for name in names if name.endswith((".py", ".pyi", ".toml", "/"))]
    assert [path for path in paths if not any(file.match(path) for file in files)] == []
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    types = [name for name in names if re.fullmatch(r"([A-Z][a-z]+)+", name)]
    assert [name for name in types if not re.search(rf"^class {name}\b", source, re.MULTILINE)] == []


if __name__ == "__main__":
    for page in map(Path.resolve, map(Path, sys.argv[1:])):
        for excerpt, output in stale_excerpts(page):
            page.write_text(page.read_text().replace(excerpt, refreshed(excerpt, output)))
