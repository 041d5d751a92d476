"""Export the architectures that people run, with seeded weights: `python architectures.py FOLDER [NAME...]`.

The code is that of PaddleClas, PaddleDetection, PaddleSeg and PaddleNLP, which must be on the path.
"""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

# The packages import these for training, plotting and downloads.
UNUSED = """aistudio_sdk colorlog cv2 filelock huggingface_hub matplotlib pip pycocotools requests safetensors
scipy sklearn tqdm visualdl paddleclas.ppcls.utils.logger paddlenlp.generation paddlenlp.quantization
paddlenlp.utils.download paddlenlp.utils.downloader paddleseg.core paddleseg.datasets paddleseg.transforms
ppdet.data ppdet.metrics ppdet.modeling.mot""".split()  # noqa: SIM905


class Unused:
    def find_spec(self, name, *_):
        if any(name == each or name.startswith(f"{each}.") for each in UNUSED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(
            __all__=[], GenerationMixin=type("Mixin", (), {"prepare_inputs_for_generation": None})
        )

    def exec_module(self, module):
        pass


def bare(*names):
    """Import packages without their __init__.py, which brings in the whole toolkit."""
    for name in names:
        sys.modules.setdefault(name, importlib.util.module_from_spec(importlib.util.find_spec(name)))


def pictures(name="x"):
    return InputSpec([None, 3, None, None], "float32", name)


def classifier(module, name):
    def build():
        bare("paddleclas", "paddleclas.ppcls.arch", "paddleclas.ppcls.arch.backbone")
        package = "paddleclas.ppcls.arch.backbone"
        bare(f"{package}.legendary_models", f"{package}.model_zoo")
        models = importlib.import_module(f"{package}.{module}")
        return nn.Sequential(getattr(models, name)(class_num=10), nn.Softmax()), [pictures()]

    return build


def segmenter():
    bare("paddleseg")
    from paddleseg.models import PPLiteSeg
    from paddleseg.models.backbones import STDC1

    return PPLiteSeg(5, STDC1(), arm_out_chs=[32, 64, 128], seg_head_inter_chs=[32, 64, 64]), [pictures()]


def ernie():
    bare("paddlenlp", "paddlenlp.transformers")
    sys.modules["paddlenlp"].__version__ = importlib.metadata.version("paddlenlp")
    from paddlenlp.transformers import model_utils

    vars(sys.modules["paddlenlp.transformers"]).update(vars(model_utils))
    from paddlenlp.transformers.ernie.modeling import ErnieConfig, ErnieForSequenceClassification

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    model = ErnieForSequenceClassification(
        ErnieConfig(vocab_size=100, use_task_id=True, num_labels=5, **sizes)
    )
    return model, [InputSpec([None, None], "int64", name) for name in ("input_ids", "token_type_ids")]


def detector(settings, *inputs, prepare=lambda model: None):
    def build():
        bare("ppdet")
        from ppdet import modeling
        from ppdet.core import workspace

        follow_paddle(modeling.ops)
        workspace.merge_config({"num_classes": CLASSES, **settings})
        model = workspace.create(next(iter(settings)))
        prepare(model)
        sizes = {name: InputSpec([None, 2], "float32", name) for name in inputs}
        return model, [{"image": pictures("image"), **sizes}]

    return build


def follow_paddle(ops):
    """PaddleDetection 2.6 writes three operators as only a .pdmodel has them."""
    if ops.multiclass_nms.__module__ == __name__:
        return
    original = ops.multiclass_nms

    def multiclass_nms(boxes, scores, **given):
        if paddle.__version__ < "3" and not paddle.in_dynamic_mode():
            return original(boxes, scores, **given)
        order = "score_threshold nms_top_k keep_top_k nms_threshold normalized nms_eta background_label"
        settings = [({"background_label": -1} | given)[name] for name in order.split()]
        found, _, counts = paddle._C_ops.multiclass_nms3(boxes, scores, given.get("rois_num"), *settings)
        return found, counts, None

    ops.multiclass_nms = paddle.jit.not_to_static(multiclass_nms)
    ops.generate_proposals = paddle.vision.ops.generate_proposals
    ops.distribute_fpn_proposals = paddle.vision.ops.distribute_fpn_proposals


def to_deploy(model):
    for layer in model.sublayers():
        if hasattr(layer, "convert_to_deploy"):
            layer.convert_to_deploy()


def nms(**settings):
    return {
        "name": "MultiClassNMS",
        "nms_top_k": 1000,
        "keep_top_k": 20,
        "score_threshold": 0.025,
        **settings,
    }


CLASSES = 80
PP_YOLOE = {
    "YOLOv3": {
        "backbone": "CSPResNet",
        "neck": "CustomCSPPAN",
        "yolo_head": "PPYOLOEHead",
        "post_process": None,
    },
    "depth_mult": 0.33,
    "width_mult": 0.5,
    "CSPResNet": {"return_idx": [1, 2, 3], "use_large_stem": True, "use_alpha": True},
    "CustomCSPPAN": {"out_channels": [768, 384, 192], "act": "swish", "spp": True},
    "PPYOLOEHead": {"nms": nms(nms_threshold=0.7)},
}
PICODET = {
    "PicoDet": {"backbone": "LCNet", "neck": "LCPAN", "head": "PicoHeadV2"},
    "LCNet": {"scale": 0.75, "feature_maps": [3, 4, 5]},
    "LCPAN": {"out_channels": 96, "use_depthwise": True, "num_features": 4},
    "PicoHeadV2": {
        "conv_feat": {
            "name": "PicoFeat",
            "feat_in": 96,
            "feat_out": 96,
            "num_convs": 2,
            "num_fpn_stride": 4,
            "share_cls_reg": True,
            "use_se": True,
        },
        "fpn_stride": [8, 16, 32, 64],
        "feat_in_chan": 96,
        "reg_max": 7,
        "cell_offset": 0.5,
        "loss_class": {"name": "VarifocalLoss"},
        "nms": nms(nms_threshold=0.6),
    },
}
FASTER_RCNN = {
    "FasterRCNN": {
        "backbone": "ResNet",
        "neck": "FPN",
        "rpn_head": "RPNHead",
        "bbox_head": "BBoxHead",
        "bbox_post_process": "BBoxPostProcess",
    },
    "ResNet": {"depth": 18, "return_idx": [0, 1, 2, 3]},
    "FPN": {"out_channel": 32},
    "RPNHead": {
        "anchor_generator": {
            "anchor_sizes": [[32], [64], [128], [256], [512]],
            "strides": [4, 8, 16, 32, 64],
        },
        "test_proposal": {"min_size": 0.0, "nms_thresh": 0.7, "pre_nms_top_n": 50, "post_nms_top_n": 30},
    },
    "BBoxHead": {
        "head": "TwoFCHead",
        "bbox_assigner": "BBoxAssigner",
        "roi_extractor": {"resolution": 7, "sampling_ratio": 0, "aligned": True},
    },
    "TwoFCHead": {"out_channel": 64},
    "BBoxPostProcess": {"decode": "RCNNBox", "nms": nms(nms_top_k=-1)},
}
ARCHITECTURES = {
    "resnet": classifier("legendary_models.resnet", "ResNet18_vd"),
    "mobilenet_v1": classifier("legendary_models.mobilenet_v1", "MobileNetV1_x0_25"),
    "mobilenet_v2": classifier("model_zoo.mobilenet_v2", "MobileNetV2_x0_25"),
    "mobilenet_v3": classifier("legendary_models.mobilenet_v3", "MobileNetV3_small_x0_5"),
    "lcnet": classifier("legendary_models.pp_lcnet", "PPLCNet_x0_5"),
    "liteseg": segmenter,
    "ernie": ernie,
    "ppyoloe": detector(PP_YOLOE, "scale_factor", prepare=to_deploy),
    "picodet": detector(PICODET, "scale_factor"),
    "faster_rcnn": detector(FASTER_RCNN, "im_shape", "scale_factor"),
}


def seed(model, specs):
    """Weights under which values neither die out nor grow, and few boxes pass. Some layers start as zeros."""
    random = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        shape = parameter.shape
        if len(shape) > 1 and "proj_conv" not in name:
            inputs = shape[0] if len(shape) == 2 else np.prod(shape[1:])
            parameter.set_value(random.normal(0, inputs**-0.5, shape).astype("f"))
        elif len(shape) == 1:
            parameter.set_value(parameter + paddle.to_tensor(random.uniform(0, 0.2, shape).astype("f")))

    def level(layer, _, result):
        size = result.square().mean().sqrt()
        layer.weight.set_value(layer.weight / size)
        return result / size

    def example(spec):
        if isinstance(spec, dict):
            return {name: example(each) for name, each in spec.items()}
        if len(spec.shape) == 4:
            return paddle.to_tensor(random.uniform(-1, 1, (1, 3, 192, 192)).astype("f"))
        return paddle.full([1, 2], 192 if spec.name == "im_shape" else 1, spec.dtype)

    biasless = [each for each in model.sublayers() if isinstance(each, nn.Conv2D) and each.bias is None]
    hooks = [each.register_forward_post_hook(level) for each in biasless]
    with paddle.no_grad():
        model(*map(example, specs))
    for hook in hooks:
        hook.remove()


EDITS = {
    "paddle.shape(topk_rois)[0])": "paddle.shape(topk_rois)[0:1])",
    "paddle.slice(paddle.shape(im_shape), [0], [0], [1])": "paddle.shape(im_shape)[0]",
    "paddle.concat([scale_x, scale_y,": "paddle.stack([scale_x, scale_y,",
    "bbox_num_i = bbox_num[i]": "bbox_num_i = bbox_num[i:i + 1]",
}


def copy_detection_code(folder):
    """PaddleDetection 2.6 is older than tensors with no axes. An export reads the source files."""
    shutil.copytree(importlib.util.find_spec("ppdet").submodule_search_locations[0], folder / "ppdet")
    for path in (folder / "ppdet" / "modeling").rglob("*.py"):
        text = path.read_text("utf-8")
        for old, new in EDITS.items():
            text = text.replace(old, new)
        path.write_text(text, "utf-8")
    sys.path.insert(0, str(folder))


scratch = tempfile.TemporaryDirectory()
copy_detection_code(Path(scratch.name))
sys.meta_path.insert(0, Unused())
for name in sys.argv[2:] or ARCHITECTURES:
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model, specs = ARCHITECTURES[name]()
        model.eval()
        seed(model, specs)
        paddle.jit.save(paddle.jit.to_static(model, specs, full_graph=True), str(Path(sys.argv[1], name)))
