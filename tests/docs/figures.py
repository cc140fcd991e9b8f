"""Reads the benchmarks' tables, and checks that each derived figure follows from those it comes from."""

import re
from itertools import groupby

from tools.benchmarks import record

PAGE = record.PAGE.read_text("utf-8")
SECTIONS = {section["name"]: section for section in record.SECTION.finditer(PAGE)}
PEERS = ("PyTorch", "torch", "ONNX")


def tables(text):
    """Each table as a list of rows, each of which maps a column's name to its cell."""
    found = []
    for is_table, lines in groupby(record.TARGET.sub("", text).splitlines(), lambda line: line[:1] == "|"):
        if is_table:
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
            found.append([dict(zip(header, row, strict=True)) for row in rows])
    return found


def number(cell):
    return float(re.search(r"-?\d[\d.]*(e[-+]\d+)?", cell)[0])


def _bounds(cell):
    """What may have been rounded to the cell's figure."""
    decimals = len(re.search(r"\d+\.?(\d*)", cell)[1])
    return number(cell) - 0.5 * 10**-decimals, number(cell) + 0.5 * 10**-decimals


def assert_quotient(cell, above, below):
    (low, high), (least, most), (smallest, largest) = map(_bounds, (cell, above, below))
    assert low * smallest <= most and high * largest >= least, f"{cell} is not {above} / {below}"


def _quickest(row, *prefixes):
    return min((cell for name, cell in row.items() if cell and name.startswith(prefixes)), key=number)


def _quotients(row, first):
    """(quotient, numerator, denominator), by the columns that the row has. `first` heads its table."""
    if "Fastest peer ÷ ours" in row:
        yield row["Fastest peer ÷ ours"], _quickest(row, *PEERS), row["Ours"]
    if "With q/k norm, ms" in row:
        yield row["Ratio"], row["With q/k norm, ms"], row["Plain, ms"]
    if "Patched" in row:
        yield row["Ratio"], row["Unpatched"], row["Patched"]
    if "A page, s" in row:
        yield row["Speed-up"], first["A page, s"], row["A page, s"]
    if "A step, s" in row and row["Speed-up"]:
        yield row["Speed-up"], first["A step, s"], row["A step, s"]


def checked_quotients(text):
    """How many there are."""
    found = [x for table in tables(text) for row in table for x in _quotients(row, table[0])]
    for quotient in found:
        assert_quotient(*quotient)
    return len(found)


def outline(text):
    """Each table's columns, and the names of its rows."""
    return [(list(table[0]), [next(iter(row.values())) for row in table]) for table in tables(text)]


def assert_sound(output):
    """A benchmark's figures are finite and positive, and its ratios follow from them."""
    assert not re.search(r"\b(nan|inf)\b|\| -\d", output)
    assert checked_quotients(output) > 0


def assert_as_documented(output, name):
    """Its first table also has the columns and rows that this section shows."""
    assert outline(output)[:1] == outline(SECTIONS[name]["figures"])
    assert_sound(output)
