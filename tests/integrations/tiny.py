"""The libraries' real classes at toy sizes, with inputs for them."""

import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle

import paddle_fusion as pf
from paddle_fusion.engine.step import Stepper
from tools.paddleocr_vl_folder import NAME, V1

IMAGE, VISION_START = 5, 7
TEXT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
MULTIMODAL = dict(TEXT, image_token_id=IMAGE, video_token_id=6, vision_start_token_id=VISION_START)
SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "image_size": 112,
}
QWEN2_5_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 64,
    "window_size": 56,
}


def _mrope(kind, sections=(2, 3, 3)):
    return {"type": kind, "rope_type": kind, "mrope_section": list(sections)}


def _paddlex(module):
    return import_module(f"paddlex.inference.models.doc_vlm.modeling.{module}")


def formers(family, model, config, **options):
    package = f"paddleformers.transformers.{family}"
    options.setdefault("fuse_rms_norm", False)  # its default has no CPU kernel
    config = getattr(import_module(f"{package}.configuration"), config)(**options)
    for part in (config, getattr(config, "text_config", None), getattr(config, "vision_config", None)):
        if part is not None:
            part.fuse_rms_norm = options["fuse_rms_norm"]
            part._attn_implementation = options.get("_attn_implementation", "eager")
    return getattr(import_module(f"{package}.modeling"), model)(config)


OCR_VL = dict(MULTIMODAL, head_dim=24, rope_scaling=_mrope("default", (2, 5, 5)), vision_config=SIGLIP)


def ocr_vl(**options):
    config = _paddlex("paddleocr_vl._config").PaddleOCRVLConfig(**OCR_VL | options)
    return _paddlex("paddleocr_vl").PaddleOCRVLForConditionalGeneration(config)


def docbee(**options):
    module, vision = _paddlex("qwen2_vl"), {"depth": 2, "embed_dim": 32, "num_heads": 2, "hidden_size": 64}
    sizes = dict(MULTIMODAL, dtype="float32", rope_scaling=_mrope("mrope"), vision_config=vision)
    return module.PPDocBeeInference(module.Qwen2VLConfig(**sizes | options))


def docbee2(**options):
    module, vision = _paddlex("qwen2_5_vl"), dict(QWEN2_5_VISION, depth=16)  # it reads block 15
    sizes = dict(MULTIMODAL, dtype="float32", rope_scaling=_mrope("mrope"), vision_config=vision)
    return module.PPDocBee2Inference(
        module.Qwen2_5_VLConfig(**sizes | {"tie_word_embeddings": True} | options)
    )


def chart2table(**options):
    vision = {
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "global_attn_indexes": [1],
        "mlp_dim": 48,
        "image_size": 128,
        "window_size": 3,
        "output_channels": 16,
    }
    config = _paddlex("_config_pp_chart2table").PPChart2TableConfig(
        image_token_index=IMAGE,
        image_seq_length=4,
        pad_token_id=0,
        eos_token_id=2,
        text_config=dict(TEXT, num_key_value_heads=4),
        vision_config=vision | options,
    )
    return _paddlex("GOT_ocr_2_0").PPChart2TableInference(config)


def qwen2(**options):
    module = _paddlex("qwen2")
    return module.Qwen2ForCausalLM(module.Qwen2Config(**TEXT | options))


def formers_llama(**options):
    return formers("llama", "LlamaForCausalLM", "LlamaConfig", **TEXT | options)


def _without_fleet():
    """These modules build PaddleFleet's variants of Qwen, and cannot be imported without that GPU package."""
    stand_ins = {
        "gpt_provider": SimpleNamespace(GPTModelProvider=object),
        "qwen3_vl.modeling_fleet": mock.Mock(),
    }
    for name, module in stand_ins.items():
        sys.modules.setdefault(f"paddleformers.transformers.{name}", module)
    sys.modules.setdefault("paddleformers.nn.moe_deepep.moe_factory", mock.Mock())  # for expert parallelism


def formers_qwen2(**options):
    _without_fleet()
    return formers("qwen2", "Qwen2ForCausalLMDeprecated", "Qwen2Config", **TEXT | options)


def formers_ernie(**options):
    return formers("ernie4_5", "Ernie4_5ForCausalLM", "Ernie4_5Config", **TEXT | {"head_dim": 24} | options)


def formers_qwen2_5_vl(**options):
    vision = dict(QWEN2_5_VISION, depth=2, fullatt_block_indexes=[1])
    sizes = dict(MULTIMODAL, rope_scaling=_mrope("default"), vision_config=vision)
    return formers("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", "Qwen2_5_VLConfig", **sizes | options)


def formers_ocr_vl(**options):
    # This module cannot be imported without Triton, whose one kernel it would use only on a GPU.
    kernels = SimpleNamespace(apply_rotary_pos_emb_vision=SimpleNamespace(is_available=lambda *_: False))
    sys.modules.setdefault("paddleformers.triton_kernels", kernels)
    sizes = dict(MULTIMODAL, head_dim=16, rope_scaling=_mrope("default"), vision_config=SIGLIP)
    return formers(
        "paddleocr_vl", "PaddleOCRVLForConditionalGeneration", "PaddleOCRVLConfig", **sizes | options
    )


EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
IMAGE_TOKENS = {name: MULTIMODAL[name] for name in MULTIMODAL.keys() - TEXT.keys()}


def formers_qwen3(**options):
    _without_fleet()
    return formers("qwen3", "Qwen3ForCausalLMDeprecated", "Qwen3Config", **TEXT | {"head_dim": 24} | options)


def formers_qwen3_moe(**options):
    _without_fleet()
    sizes = TEXT | EXPERTS | {"head_dim": 24, "num_hidden_layers": 3, "mlp_only_layers": [0]}
    return formers("qwen3_moe", "Qwen3MoeForCausalLMDeprecated", "Qwen3MoeConfig", **sizes | options)


def _qwen3_vl(family, name, text, options):
    _without_fleet()
    vision = dict(
        QWEN2_5_VISION, depth=3, deepstack_visual_indexes=[0, 1], patch_size=14, num_position_embeddings=16
    )
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = (
        TEXT
        | {
            "head_dim": 16,
            "num_hidden_layers": 3,
            "rope_scaling": rope,
            "rope_parameters": rope | {"rope_theta": 1e4},
        }
        | text
    )
    parts = {"text_config": text, "vision_config": vision, **IMAGE_TOKENS, **options}
    return formers(family, f"{name}ForConditionalGenerationDeprecated", f"{name}Config", **parts)


def formers_qwen3_vl(**options):
    return _qwen3_vl("qwen3_vl", "Qwen3VL", {}, options)


def formers_qwen3_vl_moe(**options):
    return _qwen3_vl("qwen3_vl_moe", "Qwen3VLMoe", EXPERTS, options)


def formers_glm_ocr(**options):
    vision = dict(QWEN2_5_VISION, depth=2)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    parts = {
        "text_config": TEXT | {"rope_parameters": rope},
        "vision_config": vision,
        "image_token_id": IMAGE,
    }
    return formers("glm_ocr", "GlmOcrForConditionalGeneration", "GlmOcrConfig", **parts | options)


def formers_gemma3(**options):
    sizes = TEXT | {
        "head_dim": 24,
        "query_pre_attn_scalar": 20,
        "sliding_window": 100,
        "final_logit_softcapping": 3.0,
    }
    sizes["layer_types"] = ["sliding_attention", "full_attention"]
    return formers("gemma3_text", "Gemma3ForCausalLM", "Gemma3TextConfig", **sizes | options)


PADDLEX = [ocr_vl, docbee, docbee2, chart2table, qwen2]
FORMERS = [formers_llama, formers_qwen2, formers_ernie, formers_qwen2_5_vl, formers_ocr_vl]
FAMILIES = PADDLEX + FORMERS
NEWER = [
    formers_qwen3,
    formers_qwen3_moe,
    formers_qwen3_vl,
    formers_qwen3_vl_moe,
    formers_glm_ocr,
    formers_gemma3,
]
UNCACHED = [formers_qwen2_5_vl, formers_ocr_vl]  # their `generate` drops the cache
_PATCH_SHAPES = {
    ocr_vl: [3, 14, 14],
    formers_ocr_vl: [3, 14, 14],
    docbee: [1176],
    docbee2: [1176],
    formers_qwen2_5_vl: [1176],
    formers_qwen3_vl: [1176],
    formers_qwen3_vl_moe: [1176],
    formers_glm_ocr: [1176],
}


def build(family, **options):
    """In eval mode, with weights large enough that every term, positions included, moves the logits."""
    model, rng = family(**options), np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        shape = parameter.shape
        if len(shape) == 1:
            mean, spread = float(name.endswith("weight")), 0.2
        else:
            mean, spread = 0, 0.1 if "embed_tokens" in name else np.prod(shape[1:]) ** -0.5
        parameter.set_value(rng.normal(mean, spread, shape).astype("float32"))
    model.eval()
    if model.generation_config is not None:
        model.generation_config.use_cache = True
    return model


def prompts(family, rows=(((4, 6),),), padding="left"):
    """A padded batch. Each row lists the (height, width) of its images, in patches."""
    rng, sequences = np.random.default_rng(1), []
    for grids in rows:
        ids = list(rng.integers(10, 128, 3))
        if family is chart2table:  # one image of four tokens, and rows that still differ in length
            ids, grids = ids * len(grids), [(4, 4)]
        for height, width in grids:
            ids += [VISION_START] + [IMAGE] * (height * width // 4)
        sequences.append(ids + list(rng.integers(10, 128, 5)))
    if family not in (*_PATCH_SHAPES, chart2table):
        sequences = [list(rng.integers(10, 128, len(ids))) for ids in sequences]
    longest = max(map(len, sequences))
    gaps = [[0] * (longest - len(ids)) for ids in sequences]
    ids = np.array([g + s if padding == "left" else s + g for g, s in zip(gaps, sequences, strict=True)])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).astype("int64")}
    if family is chart2table:
        inputs["images"] = rng.normal(size=[len(rows), 3, 128, 128]).astype("float32")
    elif family in _PATCH_SHAPES:
        grids = np.array([(1, *grid) for row in rows for grid in row])
        inputs["image_grid_thw"] = grids
        inputs["pixel_values"] = rng.normal(size=[grids.prod(1).sum(), *_PATCH_SHAPES[family]]).astype(
            "float32"
        )
    return {name: paddle.to_tensor(value) for name, value in inputs.items()}


def logits(model, inputs, **options):
    with paddle.no_grad():
        return model(**inputs, **options, return_dict=True).logits.astype("float32").numpy()


def generate(model, inputs, **options):
    """Returns the new ids and every step's last logits."""
    steps = []

    def record(layer, arguments, outputs):
        steps.append((outputs[0] if isinstance(outputs, tuple | list) else outputs.logits)[:, -1].numpy())

    hook = model.register_forward_post_hook(record)
    options.setdefault("max_new_tokens", 5)
    if type(model).__name__ == "Ernie4_5ForCausalLM":  # it keeps no cache of its own making
        options["past_key_values"] = import_module("paddleformers.transformers.cache_utils").DynamicCache()
    takes_a_dict = type(model).__module__.startswith("paddlex") and hasattr(model, "model")
    ids = (
        model.generate(dict(inputs), **options)
        if takes_a_dict
        else model.generate(**inputs, **options, use_cache=True)
    )
    hook.remove()
    return ids[0].numpy(), np.stack(steps)


@contextmanager
def engine_steps():
    """A list with an entry for each step of an engine, in any thread: the number of its sequences."""
    steps, run = [], Stepper.run
    with mock.patch.object(Stepper, "run", lambda self, batch: steps.append(len(batch)) or run(self, batch)):
        yield steps


def patched(model, weight_dtype=None, **options):
    pf.patch(model, weight_dtype, verbose=False, **options)
    return model


def assert_close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


def never_stop(model):
    for config in filter(None, (model.generation_config, model.config)):
        config.eos_token_id = 10**6


def formers_phi3(**options):
    return formers("phi3", "Phi3ForCausalLM", "Phi3Config", **TEXT | options)


def formers_qwen3_next(**options):
    _without_fleet()
    linear = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 16, "value_head_dim": 8}
    sizes = TEXT | EXPERTS | {f"linear_{name}": size for name, size in linear.items()}
    sizes |= {"head_dim": 24, "shared_expert_intermediate_size": 32, "mlp_only_layers": [1]}
    sizes["layer_types"] = ["linear_attention", "full_attention"]
    return formers("qwen3_next", "Qwen3NextForCausalLM", "Qwen3NextConfig", **sizes | options)


def for_dpo(model, **options):
    """As PaddleFormers' DPO workflow sets a model up."""
    settings = import_module("paddleformers.cli.train.dpo.dpo_argument").DPOConfig(**options)
    model.config.dpo_config = settings
    model.criterion = type(model.criterion)(model.config)
    return model


def known_models():
    """Between them they hold every class that `patch` knows."""
    peft = import_module("paddleformers.peft")
    for family in [*FAMILIES, *NEWER, formers_phi3, formers_qwen3_next]:
        yield build(family)
    with TemporaryDirectory() as folder:
        reader = import_module("tests.docs.ocr_models").write_reader(Path(folder), V1)
        yield import_module("paddlex").create_model(NAME, model_dir=str(reader), device="cpu")
    yield for_dpo(build(formers_llama))
    yield build(ocr_vl, use_flash_attention=True)
    yield build(formers_qwen3_moe, fd_fallback=True)
    yield peft.LoRAModel(build(formers_llama), peft.LoRAConfig(target_modules=[".*o_proj"], r=2))
