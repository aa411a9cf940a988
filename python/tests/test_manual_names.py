"""Every test and every path of the repository that the manual names exists."""

import fnmatch
import functools
import re
import subprocess
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "examples/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES.remove(ROOT / "CHANGELOG.md")  # It also names what has been removed.

TEST_NAME = r"(?:Test|Fuzz|Benchmark)[A-Z]\w*|test_\w+"
SOURCE_SUFFIXES = (".go", ".c", ".cu")  # A bare header, such as cuda.h, may belong to the system.
# These are the forms of an address, although they start like a path.
ADDRESSES = {"worker/channel", "worker/key"}


@functools.cache
def repository_paths() -> set[str]:
    """Returns the files that git does not ignore, and their folders."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    files = [PurePosixPath(name) for name in listed if (ROOT / name).is_file()]
    return {str(path) for file in files for path in (file, *file.parents)} - {"."}


@functools.cache
def defined_tests() -> set[str]:
    names = set()
    for path in repository_paths():
        if path.endswith(("_test.go", ".py")):
            source = (ROOT / path).read_text("utf-8")
            names.update(re.findall(rf"^(?:func|def|async def) ({TEST_NAME})\(", source, re.MULTILINE))
    return names


def code_of(text: str) -> str:
    """Returns what a page has in backticks: its inline code and its shell commands."""
    commands = re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
    return "\n".join(commands + re.findall(r"`([^`]+)`", prose))


def expand_braces(word: str) -> list[str]:
    match = re.search(r"\{([^{}]*)\}", word)
    if match is None:
        return [word]
    choices = [word[: match.start()] + choice + word[match.end() :] for choice in match[1].split(",")]
    return [expanded for choice in choices for expanded in expand_braces(choice)]


def path_is_missing(word: str) -> bool:
    """Says whether a word looks like a path in the repository, and is none."""
    paths = repository_paths()
    path = word.removeprefix("./").removesuffix("...").rstrip("/")
    if "/" in path and path.split("/")[0] in paths:
        package = re.sub(r"\.[A-Z][\w.]*$", "", path)  # as in internal/core.Core
        return path not in ADDRESSES and package not in paths and not fnmatch.filter(paths, path)
    if path.endswith(SOURCE_SUFFIXES) or re.fullmatch(r"test_\w+\.py", path):
        return path not in paths and not fnmatch.filter(paths, f"*/{path}")
    return False


def missing_names(text: str) -> list[str]:
    code = code_of(text)
    tests = re.findall(rf"\b({TEST_NAME})\b(?!\.py)", code)
    words = [path for word in re.findall(r"[\w./*{},-]+", code) for path in expand_braces(word)]
    return [name for name in tests if name not in defined_tests()] + list(filter(path_is_missing, words))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_tests_and_paths_of_a_page_exist(page: Path) -> None:
    assert missing_names(page.read_text("utf-8")) == []


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("`TestGone`, `FuzzGone` and `test_gone`", ["TestGone", "FuzzGone", "test_gone"]),
        ("```sh\ngo test ./internal/gone -run TestGone\n```", ["TestGone", "./internal/gone"]),
        ("`internal/{wire,gone}` and `internal/*/gone_*.go`", ["internal/gone", "internal/*/gone_*.go"]),
        ("`gone.go` and `test_gone.py`", ["gone.go", "test_gone.py"]),
        ("`FuzzDecode`, `python/`, `./cmd/...`, `test_manual_names.py`, `b/inbox` and TestGone", []),
    ],
)
def test_a_missing_name_is_found(text: str, missing: list[str]) -> None:
    assert missing_names(text) == missing
