"""The docs' Python runs, their command lines parse, and their links and file names lead somewhere."""

import itertools
import multiprocessing
import os
import re
import runpy
import shlex
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.released.surface import command_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block that is not a program, such as a signature, is marked `text`.
LANGUAGES = {"python", "sh", "json", "text", "mermaid", "diff"}  # test_extending.py applies the diffs
MARKS = {
    "drop-in.md": pytest.mark.wide,  # it downloads a model
    "transformers.md": pytest.mark.wide,  # its process would import transformers again
}
# What `torchrun` sets for a job of one process. Port 0 is any free one.
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page, language):
    return [each for each in tokens(page) if each.type == "fence" and each.info == language]


def program(page):
    """The page's Python as one script, in which each line keeps its number."""
    lines = []
    for block in blocks(page, "python"):
        lines += [""] * (block.map[0] + 1 - len(lines)) + block.content.splitlines()
    return "\n".join(lines)


def run_script(script):
    os.chdir(script.parent)
    os.environ.update(TORCHRUN)
    runpy.run_path(str(script), run_name="__main__")


def command_lines(page):
    """The arguments of each `warploom` command, wherever it stands in a line."""
    for block in blocks(page, "sh"):
        for line in block.content.replace("\\\n", " ").splitlines():
            words = shlex.shlex(line, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            for _, group in itertools.groupby(words, lambda word: not word.strip("();<>|&")):
                command = list(itertools.dropwhile(re.compile(r"\w+=").match, group))
                if command[1:2] == ["-m"]:
                    del command[:2]
                if command and Path(command[0]).name == "warploom":
                    yield command[1:]


def anchors(page):
    """As GitHub makes them from the headings."""
    seen, found = Counter(), set()
    for opening, heading in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(each.content for each in heading.children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def broken_links(page):
    for token in (child for each in tokens(page) for child in each.children or ()):
        address = token.attrs.get("href") or token.attrs.get("src")
        if address and not (link := urlsplit(address)).scheme:
            target = page.parent / unquote(link.path) if link.path else page
            has_anchor = link.fragment and target.suffix == ".md"
            if not target.exists() or (has_anchor and unquote(link.fragment) not in anchors(target)):
                yield address


def named_sources(page):
    spans = (child for each in tokens(page) for child in each.children or () if child.type == "code_inline")
    return [each.content for each in spans if re.fullmatch(r"[\w/]+\.py", each.content)]


every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=MARKS.get(page.name, ())) for page in PAGES if program(page)],
)
def test_the_python_of_a_page_runs(page, tmp_path):
    script = tmp_path / f"{page.name}.py"
    script.write_text(program(page))
    # A process of its own, forked from one that has paid for the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", __name__])
    with ProcessPoolExecutor(1, context) as process:
        process.submit(run_script, script).result()


@every_page
def test_no_block_escapes_by_its_language(page):
    assert {each.info for each in tokens(page) if each.type == "fence"} <= LANGUAGES


@every_page
def test_the_command_lines_parse(page):
    parser = command_parser()
    for arguments in command_lines(page):
        if not {"--help", "--version"} & set(arguments):  # those exit
            assert parser.parse_known_args(arguments)[1] == []


@every_page
def test_the_links_resolve(page):
    assert list(broken_links(page)) == []


def test_the_named_source_files_exist():
    """A page may leave out the leading folders."""
    folders = "warploom", "tests", "benchmarks", "scripts", "examples"
    paths = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {name for page in PAGES for name in named_sources(page)} - {"run.py"}  # a pack makes that one
    assert "kernels/abi.py" in named
    assert not {name for name in named if not any(path.endswith(f"/{name}") for path in paths)}


def test_the_checks_read_a_page_as_its_reader_does(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `precise` pass\n"
        "[a](#the-precise-pass) [b](page.md#gone) ![c](lost.png) [d](https://example.org) `[e](code)`\n"
        "```sh\n"
        "A=1 .venv/bin/warploom info \\\n  --arch sm90 > log  # warploom demo\n"
        "pip install warploom && python -m warploom demo\n"
        "```\n"
        "```python\nx = 1\n```\n"
    )
    assert list(broken_links(page)) == ["page.md#gone", "lost.png"]
    assert list(command_lines(page)) == [["info", "--arch", "sm90"], ["demo"]]
    assert program(page).splitlines() == [""] * 8 + ["x = 1"]
