"""Runs docling's VLM pipeline, the baseline of tools.benchmarks.documents.

docling_pipeline.py transformers|URL FOLDER PDF...
"""

from __future__ import annotations

import sys
from pathlib import Path


def main(engine: str, folder: str, *pdfs: str) -> None:
    from docling.datamodel.base_models import InputFormat
    from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
    from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions, TransformersVlmEngineOptions
    from docling.document_converter import DocumentConverter, PdfFormatOption
    from docling.pipeline.vlm_pipeline import VlmPipeline
    from docling_core.types.doc import ContentLayer

    is_remote = engine != "transformers"
    remote = ApiVlmEngineOptions(url=f"{engine}/v1/chat/completions", timeout=900) if is_remote else None
    model = VlmConvertOptions.from_preset(
        "granite_docling", engine_options=remote or TransformersVlmEngineOptions()
    )
    options = VlmPipelineOptions(vlm_options=model, enable_remote_services=is_remote)
    converter = DocumentConverter(
        format_options={InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)}
    )
    for pdf in map(Path, pdfs):
        document = converter.convert(pdf, page_range=(1, 1)).document
        text = document.export_to_text(included_content_layers={ContentLayer.BODY, ContentLayer.FURNITURE})
        Path(folder, f"{pdf.stem}.txt").write_text(text, "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
