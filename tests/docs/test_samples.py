"""Runs the Python blocks of the README and the docs. The blocks of one file share a namespace, in order.

`<!-- pytest: model -->` or `<!-- pytest: integration -->` on the line before a block gives it that marker:
it then runs after the file's unmarked blocks that precede it. `<!-- pytest: skip -->` is only compiled.
"""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?: *<!-- pytest: (\w+) -->\n+)? *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks_of(text):
    """(marker or None, code), the code moved down to its own line numbers."""
    return [
        (block[1], "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]))
        for block in BLOCK.finditer(text)
    ]


def script_for(page, marker):
    blocks = blocks_of(page.read_text())
    last = max(i for i, (own, _) in enumerate(blocks) if own == marker)
    chosen = [code for own, code in blocks[: last + 1] if own in (None, marker)]
    lines = [""] * max(code.count("\n") for code in chosen)
    for code in chosen:
        for number, line in enumerate(code.splitlines()):
            lines[number] = line or lines[number]
    return "\n".join(lines)


def samples():
    for page in PAGES:
        for marker in dict.fromkeys(own for own, _ in blocks_of(page.read_text()) if own != "skip"):
            marks = [getattr(pytest.mark, marker)] if marker else []
            yield pytest.param(page, marker, marks=marks, id=f"{page.name}-{marker or 'plain'}")


@pytest.mark.parametrize(("page", "marker"), list(samples()))
def test_the_samples_run(page, marker, tmp_path, run_python):
    script = tmp_path / f"sample_{page.stem}.py"  # a file, since `to_static` reads a function's source
    script.write_text(script_for(page, marker))
    in_its_folder = (
        "import os, runpy, sys; os.chdir(sys.argv[1]); runpy.run_path(sys.argv[2], None, '__main__')"
    )
    run_python("-c", f"import sys; sys.path[0] = {str(ROOT)!r}; {in_its_folder}", tmp_path, script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_found_and_compiles(page):
    text = page.read_text()
    blocks = blocks_of(text)
    assert len(blocks) == len(re.findall(r"```py", text, re.IGNORECASE))
    assert sum(marker is not None for marker, _ in blocks) == text.count("<!-- pytest")
    for _, code in blocks:
        compile(code, page, "exec")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
