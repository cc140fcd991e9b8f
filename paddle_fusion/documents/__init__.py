"""Document conversion: `read` loads a file's pages, and `convert` turns them into Markdown with a model."""

from paddle_fusion.documents.conversion import Result, convert
from paddle_fusion.documents.files import read
from paddle_fusion.documents.page import Page

__all__ = ["Page", "Result", "convert", "read"]
