"""Export a framework's model, and record what the framework itself finds in photographs: export.py NAME FOLDER.

It runs in an environment of its own, which `scripts/test --long` makes, and writes FOLDER/model.onnx with whatever the
framework saves beside it, FOLDER/photos and FOLDER/found.npz. The weights are seeded random numbers.
"""

import os
import sys
from functools import partial
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=sys.argv[2], HF_HUB_OFFLINE="1")
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # D-FINE's assertions have no ONNX form
import cv2
import numpy as np
import torch
from PIL import Image
from skimage import data

PHOTOS = {"coffee": data.coffee(), "chelsea": data.chelsea(), "astronaut": data.astronaut()[:, 77:410]}
NAMES = dict(enumerate(["nut", "bolt", "washer", "gear", "spring"]))
WIDTH, HEIGHT, FOUND = 320, 256, 8


def batch(width, height):
    return (
        torch.from_numpy(np.stack([cv2.resize(rgb, (width, height)) for rgb in PHOTOS.values()])).permute(0, 3, 1, 2)
        / 255
    )


def enliven(model, run):
    """Fit the batch norms to the photographs. Without that, random weights answer the same for every picture."""
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    model.eval()
    for norm in norms:
        norm.momentum = 1
        norm.train().weight.data.fill_(0.3)  # larger, and the depth magnifies a pixel's rounding
    with torch.no_grad():
        run()
    model.eval()


def steady(model, scorer=None):
    """Make random weights as indifferent to TF32's rounding as trained ones. `scorer` gives a DETR's logits."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.reset_parameters()  # Transformers starts them so small that the norms' epsilon drowns the picture
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.bias.data.fill_(1)  # most values then pass the activation unbent
        elif isinstance(layer, torch.nn.Linear) and "bbox" in name and not layer.weight.any():
            torch.nn.init.normal_(layer.weight, std=0.02)  # or every box would be its anchor
        elif name.endswith("enc_score_head"):
            layer.weight.data[...] = scorer.weight.data  # the queries that rounding can swap are then background


def blur_first_layer(model):
    """Trained weights hardly notice the rounding of pixels to bytes, and random ones would."""
    first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    first.weight.data[...] = first.weight.data.mean(dim=(2, 3), keepdim=True) * first.kernel_size[0]


def spread(layers, run, share, shift=0):
    """Scale the layers that give logits, so that about this share of their values is over -shift."""
    seen = {}
    hooks = [layer.register_forward_hook(lambda layer, _, output: seen.update({layer: output})) for layer in layers]
    for layer in layers:
        layer.bias.data.zero_()
    with torch.no_grad():
        run()
    for layer, values in seen.items():
        level = np.quantile(values.numpy(), 1 - share)
        gain = 3 / (values.max() - level)  # so that no scores are tied at 1
        layer.weight.data *= gain
        layer.bias.data -= gain * level + shift
    for hook in hooks:
        hook.remove()


def ultralytics(folder, architecture, **options):
    from ultralytics import RTDETR, YOLO
    from ultralytics.data.augment import LetterBox
    from ultralytics.nn.tasks import yaml_model_load
    from ultralytics.utils import DEFAULT_CFG_DICT

    kind = RTDETR if "detr" in architecture else YOLO
    wrapper = kind(architecture)
    size = [224, 224] if wrapper.task == "classify" else [320, 320] if kind is RTDETR else [HEIGHT, WIDTH]
    model = wrapper.model = type(wrapper.model)(yaml_model_load(architecture), nc=len(NAMES), verbose=False)
    model.names, model.task, model.args, head = NAMES, wrapper.task, DEFAULT_CFG_DICT | {"imgsz": size}, model.model[-1]
    if options:
        model.end2end = True
    if kind is RTDETR:
        steady(model, head.dec_score_head[-1])
    elif wrapper.task == "pose":
        steady(model.model[:-1])  # the head has a convolution with fixed weights
    fit = LetterBox(size, scale_fill=kind is RTDETR or wrapper.task == "classify")
    pixels = torch.from_numpy(np.stack([fit(image=rgb) for rgb in PHOTOS.values()])).permute(0, 3, 1, 2) / 255
    enliven(model, run := lambda: model(pixels))
    branches = [b for name in ("cv3", "one2one_cv3") for b in getattr(head, name, None) or ()]
    layers = [branch[-1] for branch in branches] or [*getattr(head, "dec_score_head", ())[-1:]]
    spread(layers or [head.linear], run, 0.01 if layers else 0.3, shift=1.1)
    for branch in getattr(head, "cv4", None) or () if wrapper.task in ("pose", "obb") else ():
        getattr(branch[-1], "weight", torch.zeros(1)).data *= 20 if wrapper.task == "obb" else 5
    Path(wrapper.export(format="onnx", imgsz=size, **options)).rename(folder / "model.onnx")
    exported = kind(folder / "model.onnx", **({} if kind is RTDETR else {"task": wrapper.task}))
    for rgb in PHOTOS.values():
        result = exported.predict(
            rgb[..., ::-1].copy(), imgsz=size, iou=0.45, conf=0.25, retina_masks=True, verbose=False
        )[0]
        if result.probs is not None:
            yield {"scores": result.probs.top5conf, "classes": result.probs.top5}
        elif result.obb is not None:
            yield {"scores": result.obb.conf, "classes": result.obb.cls, "corners": result.obb.xyxyxyxy}
        else:
            more = {name: each.data for name in ("masks", "keypoints") if (each := getattr(result, name)) is not None}
            yield {"scores": result.boxes.conf, "classes": result.boxes.cls, "boxes": result.boxes.xyxy} | more


def hugging_face(folder, family):
    import transformers as hf

    processor_name = {"DFine": "RTDetrImageProcessorPil", "RfDetr": "RfDetrImageProcessor"}.get(family)
    side = 224 if family == "RfDetr" else 320
    processor = getattr(hf, processor_name or f"{family}ImageProcessorPil")(size={"height": side, "width": side})
    options = {"num_queries": 100, "freeze_backbone_batch_norms": False} if family != "Segformer" else {}
    config = getattr(hf, f"{family}Config")(id2label=NAMES, **options)
    model = getattr(hf, family + ("ForSemanticSegmentation" if family == "Segformer" else "ForObjectDetection"))(config)
    pixels = [processor(Image.fromarray(rgb), return_tensors="pt")["pixel_values"] for rgb in PHOTOS.values()]
    if family != "Segformer":
        steady(model, scorer := model.class_embed if family == "RfDetr" else model.model.decoder.class_embed[-1])
    for layer in model.modules():
        if family == "RfDetr" and isinstance(layer, torch.nn.Embedding):  # these go by rank, which rounding changes
            layer.weight.data.zero_()
    blur_first_layer(model)
    enliven(model, run := lambda: model(pixel_values=torch.cat(pixels)))
    outputs = ["logits"] if family == "Segformer" else ["logits", "pred_boxes"]
    if family != "Segformer":
        spread([scorer], run, FOUND / 500)

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, values):
            answer = self.model(pixel_values=values)
            return tuple(answer[name] for name in outputs)

    names = {"input_names": ["pixel_values"], "output_names": outputs}
    torch.onnx.export(Plain().eval(), (pixels[0],), folder / "model.onnx", external_data=False, **names)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    for rgb, values in zip(PHOTOS.values(), pixels, strict=True):
        with torch.no_grad():
            answer = model(pixel_values=values)
        if family == "Segformer":
            classes = processor.post_process_semantic_segmentation(answer, [rgb.shape[:2]])[0]
            yield {"classes": classes.unique(), "masks": classes == classes.unique()[:, None, None]}
        else:
            found = processor.post_process_object_detection(answer, 0.5, [rgb.shape[:2]])[0]
            yield {"scores": found["scores"], "classes": found["labels"], "boxes": found["boxes"]}


def yolox(folder, decoded):
    from yolox.config import YoloxNano
    from yolox.models import YoloxProcessor

    config = YoloxNano()
    config.num_classes, config.test_size, config.nmsthre = len(NAMES), (HEIGHT, WIDTH), 0.45
    model, processor = config.get_model(), YoloxProcessor(config)
    # The processor keeps the order of the channels that it is given, and YOLOX is trained on OpenCV's.
    pictures = [Image.fromarray(rgb[..., ::-1]) for rgb in PHOTOS.values()]
    pixels = processor(pictures)
    enliven(model, run := lambda: model(pixels))
    spread([*model.head.cls_preds], run, 0.3)
    spread([*model.head.obj_preds], run, 0.01)
    with torch.no_grad():
        for found in processor.postprocess(pictures, model(pixels), threshold=0.25):
            yield {"scores": found["scores"], "classes": found["labels"], "boxes": found["bboxes"]}
    model.head.decode_in_inference = decoded
    torch.onnx.export(model, (pixels[:1],), folder / "model.onnx", opset_version=11, dynamo=False)


def ssdlite(folder):
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=len(NAMES), score_thresh=0.5)
    blur_first_layer(model)
    enliven(model, lambda: model(batch(320, 320)))
    for block in model.head.classification_head.module_list:
        block[-1].weight.data *= 8
        block[-1].bias.data[0] = 6
    torch.onnx.export(model, (batch(320, 320)[:1],), folder / "model.onnx", opset_version=13, dynamo=False)
    for rgb in PHOTOS.values():
        with torch.no_grad():
            found = model([torch.from_numpy(rgb.copy()).permute(2, 0, 1) / 255])[0]
        yield {"scores": found["scores"], "classes": found["labels"], "boxes": found["boxes"]}


EXPORTS = {
    **{
        name: partial(ultralytics, architecture=f"{name}.yaml")
        for name in ("yolo11n", "yolo11n-seg", "yolo11n-pose", "yolo11n-obb", "yolo11n-cls", "rtdetr-l")
    },
    **{
        name: partial(ultralytics, architecture=f"{name}.yaml", nms=False)
        for name in ("yolo26n-seg", "yolo26n-pose", "yolo26n-obb")
    },
    **{name: partial(hugging_face, family=name) for name in ("RTDetr", "DFine", "RfDetr", "Segformer")},
    "yolox": partial(yolox, decoded=False),
    "yolox-decoded": partial(yolox, decoded=True),
    "ssdlite": ssdlite,
}

if __name__ == "__main__":
    (photos := Path(sys.argv[2], "photos").absolute()).mkdir(parents=True, exist_ok=True)
    os.chdir(photos.parent)
    torch.manual_seed(0)
    arrays = {}
    for photo, found in zip(PHOTOS, list(EXPORTS[sys.argv[1]](photos.parent)), strict=True):
        Image.fromarray(PHOTOS[photo]).save(photos / f"{photo}.png")
        arrays |= {f"{photo}/{name}": np.asarray(values) for name, values in found.items()}
    np.savez_compressed(photos.parent / "found.npz", **arrays)
    print({name: array.shape for name, array in arrays.items()})
