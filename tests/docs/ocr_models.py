"""Small stand-ins for the two models of the PaddleOCR-VL pipeline, in the layout of PaddleX's model cache."""

from importlib.resources import files

import paddle
from paddle.static import InputSpec

from tools.paddleocr_vl_folder import TINY, V1_6, write

LAYOUT_CONFIG = """
Global: {model_name: PP-DocLayoutV3}
Preprocess:
  - {type: Resize, target_size: [64, 64], keep_ratio: false, interp: 2}
  - {type: NormalizeImage, mean: [0, 0, 0], std: [1, 1, 1], norm_type: none}
  - {type: Permute}
label_list: [paragraph_title, text]
"""


class TitleAndParagraph(paddle.nn.Layer):
    """Finds a title and a paragraph on one page. A box is (class, score, x0, y0, x1, y1, reading order)."""

    def __init__(self):
        super().__init__()
        self.boxes = self.create_parameter([2, 7])
        self.boxes.set_value(paddle.to_tensor([[0, 0.9, 20, 20, 400, 70, 0], [1, 0.9, 20, 90, 760, 160, 1]]))

    def forward(self, im_shape, image, scale_factor):
        inputs = im_shape.sum() + image.sum() + scale_factor.sum()  # an export drops those that are unused
        return self.boxes + 0 * inputs, paddle.full([1], 2, "int32")


def write_reader(folder, release):
    return write(folder, TINY, release)


def write_cache(home):
    """PaddleX downloads nothing that it finds in `$PADDLE_PDX_CACHE_HOME/official_models`."""
    write_reader(home / "official_models/PaddleOCR-VL-1.6", V1_6)
    layout = home / "official_models/PP-DocLayoutV3"
    shapes = {"im_shape": [1, 2], "image": [1, 3, 64, 64], "scale_factor": [1, 2]}
    inputs = [InputSpec(shape, "float32", name) for name, shape in shapes.items()]
    paddle.jit.save(TitleAndParagraph(), str(layout / "inference"), input_spec=inputs)
    (layout / "inference.yml").write_text(LAYOUT_CONFIG)
    return home


def variables(home):
    """Under which PaddleX finds these models, and a font to draw with."""
    font = files("reportlab") / "fonts/Vera.ttf"
    return {"PADDLE_PDX_CACHE_HOME": str(write_cache(home)), "PADDLE_PDX_LOCAL_FONT_FILE_PATH": str(font)}
