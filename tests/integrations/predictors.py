"""Predictors and pipelines as users create them, from a folder of tiny PaddleOCR-VL weights."""

import numpy as np

from tools.paddleocr_vl_folder import NAME

PAGE = np.random.default_rng(0).integers(0, 256, [56, 84, 3], "uint8")


OPTIONS = {"max_new_tokens": 12, "min_pixels": 28 * 28, "max_pixels": 28 * 28 * 8}


def predictor(folder):
    from paddlex import create_model

    held = create_model(NAME, model_dir=folder, device="cpu")
    query = {"image": PAGE, "query": "OCR:"}
    return held, lambda **options: next(iter(held.predict(query, **OPTIONS, **options)))["result"]


def read_with(held, **options):
    (page,) = held.predict(PAGE, **OPTIONS, **options)
    return page["parsing_res_list"][0].content


def pipeline(folder):
    from paddlex import create_pipeline

    config = {
        "pipeline_name": "PaddleOCR-VL",
        "use_doc_preprocessor": False,
        "use_layout_detection": False,
        "use_queues": True,  # the model then runs in another thread
        "SubModules": {"VLRecognition": {"model_name": NAME, "model_dir": folder}},
    }
    held = create_pipeline(config=config, device="cpu")
    return held, lambda **options: read_with(held, **options)


def paddleocr(folder):
    from paddleocr import PaddleOCRVL

    held = PaddleOCRVL(
        pipeline_version="v1",
        vl_rec_model_dir=folder,
        use_layout_detection=False,
        use_doc_orientation_classify=False,
        use_doc_unwarping=False,
        device="cpu",
    )
    return held, lambda **options: read_with(held, **options)
