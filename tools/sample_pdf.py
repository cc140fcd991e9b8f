"""Writes examples/sample.pdf: `python -m tools.sample_pdf`. Its harbour and its figures are made up."""

from __future__ import annotations

from pathlib import Path

from reportlab.lib.pagesizes import letter
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Paragraph, Preformatted, SimpleDocTemplate, Spacer, Table

PATH = Path(__file__).parents[1] / "examples/sample.pdf"
SUMMARY = (
    "The harbour handled more ships this year than ever before. Most of the growth came in the autumn, when "
    "the new quay opened and the ferries moved to a winter timetable. Ships waited less, although the "
    "channel was closed for nine days of dredging."
)
TRAFFIC = [
    ["Quarter", "Ships", "Cargo in tonnes", "Hours waited"],
    ["First", "412", "86,300", "5.2"],
    ["Second", "468", "91,750", "4.9"],
    ["Third", "503", "102,400", "4.1"],
    ["Fourth", "587", "118,900", "3.6"],
]
METHOD = (
    "A ship is counted when it ties up. Its wait runs from its first call to the pilot station until then. "
    "The table gives the mean wait of each quarter, which this function works out from the harbour log:"
)
CODE = """def mean_wait(ships):
    waits = [ship.tied_up - ship.called for ship in ships]
    return sum(waits) / len(waits)"""
PLANS = "Next year the old crane will be replaced, and the fishing boats will get a pier of their own."


def write(path: Path) -> Path:
    styles = getSampleStyleSheet()
    body, heading, code = styles["BodyText"], styles["Heading2"], styles["Code"]
    body.fontSize, body.leading, code.fontSize, code.leading = 11, 15, 10, 13
    rules = [("GRID", (0, 0), (-1, -1), 0.5, "black"), ("FONT", (0, 0), (-1, 0), "Helvetica-Bold")]
    parts = [
        Paragraph("Annual report", styles["Title"]),
        Paragraph(SUMMARY, body),
        Paragraph("Traffic", heading),
        Table(TRAFFIC, 100, style=rules),
        Paragraph("Method", heading),
        Paragraph(METHOD, body),
        Spacer(0, 10),
        Preformatted(CODE, code),
        Paragraph("Plans", heading),
        Paragraph(PLANS, body),
    ]
    SimpleDocTemplate(str(path), pagesize=letter, title="Annual report", invariant=True).build(parts)
    return path


if __name__ == "__main__":
    write(PATH)
