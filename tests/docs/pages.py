"""Finds the Python samples and shell commands that the README and the docs show."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PYTHON, SHELL, NOT_CODE = ("python",), ("sh", "bash"), ("text",)
# In prose, a program with no argument is only being named.
INLINE_COMMAND = re.compile(r"(\w+=\S+ )*(python3?|pip|pytest|paddle-fusion|bash|git|cmake|cibuildwheel) \S")
ONLY_A_NAME = "python -m paddle_fusion"
SERVER = "http://127.0.0.1:8080/v1"


def blocks(text, languages):
    """Each block's code, moved down to its own line numbers."""
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in BLOCK.finditer(text)
        if block[1] in languages
    ]


def commands(text):
    """The lines of the shell blocks, without their comments, and the commands quoted in the prose."""
    lines = [line for block in blocks(text, SHELL) for line in block.replace("\\\n", "").splitlines()]
    quoted = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", BLOCK.sub("", text))]
    found = [re.sub(r"(^|\s)#.*", "", line).strip() for line in lines]
    found += [span for span in quoted if INLINE_COMMAND.match(span) and span != ONLY_A_NAME]
    return [command for command in found if command]


def needs(code):
    """The markers for what a sample or a command needs besides the package."""
    patterns = {
        "integration": r"\bpaddle(ocr|x|formers)\b",
        "model": r"HuggingFaceTB/|granite.docling|^paddle-fusion (generate|convert)|tools.(accuracy|smolvlm)",
        "tools": r"\btools[./](?!simulated_device)|\btorch\b|from docling\.",
    }
    return [getattr(pytest.mark, name) for name, pattern in patterns.items() if re.search(pattern, code)]


def plain_script(text):
    """A page's samples that need nothing else, in order: a later one may use an earlier one's names."""
    script = ""
    for code in blocks(text, PYTHON):
        if not needs(code):
            script += code[script.count("\n") :]
    return script
