"""Pretrained models, written as ONNX from their published weights, and photographs to show them."""

import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from jetfleet_server.demo.examples import Example
from jetfleet_server.demo.resnet import GraphWriter, resnet_features

DETR = "facebook/detr-resnet-50"
DETR_PHOTOS = ("astronaut.png", "coffee.png", "chelsea.png", "camera.png", "motorcycle_left.png", "rocket.jpg")
SIDE, WIDTH, HEADS, LAYERS = 480, 256, 8, 6


def photo(name):
    return Path(str(files("skimage") / "data" / name))


class TransformerWriter(GraphWriter):
    def weight(self, array):
        name = f"constant_{len(self.checkpoint)}"
        self.checkpoint[name] = array
        return name

    def dense(self, source, layer, output=None):
        product = self.add("MatMul", [source, self.weight(self.checkpoint[f"{layer}.weight"].T.copy())])
        return self.add("Add", [product, f"{layer}.bias"], output)

    def reshaped(self, source, *shape):
        return self.add("Reshape", [source, self.weight(np.int64(shape))])

    def normalised(self, source, layer):
        """As exporters write LayerNormalization before opset 17."""
        centred = self.add("Sub", [source, self.add("ReduceMean", [source], axes=[-1])])
        variance = self.add("ReduceMean", [self.add("Pow", [centred, self.weight(np.float32(2))])], axes=[-1])
        spread = self.add("Sqrt", [self.add("Add", [variance, self.weight(np.float32(1e-5))])])
        scaled = self.add("Mul", [self.add("Div", [centred, spread]), f"{layer}.weight"])
        return self.add("Add", [scaled, f"{layer}.bias"])

    def attention(self, layer, queries, keys, values):
        q, k, v = (
            self.reshaped(self.dense(source, f"{layer}.{part}_proj"), 1, -1, HEADS, WIDTH // HEADS)
            for source, part in ((queries, "q"), (keys, "k"), (values, "v"))
        )
        q = self.add("Div", [self.add("Transpose", [q], perm=[0, 2, 1, 3]), self.weight(np.float32(32**0.5))])
        shares = self.add("Softmax", [self.add("MatMul", [q, self.add("Transpose", [k], perm=[0, 2, 3, 1])])], axis=-1)
        mixed = self.add("MatMul", [shares, self.add("Transpose", [v], perm=[0, 2, 1, 3])])
        joined = self.reshaped(self.add("Transpose", [mixed], perm=[0, 2, 1, 3]), 1, -1, WIDTH)
        return self.dense(joined, f"{layer}.out_proj")

    def block(self, layer, stream, positions, memory=None):
        """`memory` is the encoder's keys and values."""
        placed = self.add("Add", [stream, positions])
        change = self.attention(f"{layer}.self_attn", placed, placed, stream)
        stream = self.normalised(self.add("Add", [stream, change]), f"{layer}.self_attn_layer_norm")
        if memory:
            change = self.attention(f"{layer}.encoder_attn", self.add("Add", [stream, positions]), *memory)
            stream = self.normalised(self.add("Add", [stream, change]), f"{layer}.encoder_attn_layer_norm")
        change = self.dense(self.add("Relu", [self.dense(stream, f"{layer}.fc1")]), f"{layer}.fc2")
        return self.normalised(self.add("Add", [stream, change]), f"{layer}.final_layer_norm")


def _sine_positions(cells):
    angles = np.outer(np.linspace(1 / cells, 1, cells) * 2 * np.pi, 10000.0 ** -np.linspace(0, 1, 64, endpoint=False))
    line = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(cells, WIDTH // 2)
    return np.float32([[np.concatenate([line[row], line[column]]) for row in range(cells) for column in range(cells)]])


def detr(folder):
    writer = TransformerWriter(load_file(hf_hub_download(DETR, "model.safetensors")))
    features = resnet_features(writer, "images", "model.backbone.conv_encoder.model.")
    features = writer.add("Conv", [features, "model.input_projection.weight", "model.input_projection.bias"])
    memory = writer.add("Transpose", [writer.reshaped(features, 1, WIDTH, -1)], perm=[0, 2, 1])
    positions = writer.weight(_sine_positions(SIDE // 32))
    for index in range(LAYERS):
        memory = writer.block(f"model.encoder.layers.{index}", memory, positions)
    queries = writer.weight(writer.checkpoint["model.query_position_embeddings.weight"][None])
    stream, keys = writer.weight(np.zeros((1, 100, WIDTH), np.float32)), writer.add("Add", [memory, positions])
    for index in range(LAYERS):
        stream = writer.block(f"model.decoder.layers.{index}", stream, queries, (keys, memory))
    stream = writer.normalised(stream, "model.decoder.layernorm")
    writer.dense(stream, "class_labels_classifier", "logits")
    for index in range(2):
        stream = writer.add("Relu", [writer.dense(stream, f"bbox_predictor.layers.{index}")])
    writer.add("Sigmoid", [writer.dense(stream, "bbox_predictor.layers.2")], "boxes")

    samples = folder / "detr-samples"
    samples.mkdir()
    for name in DETR_PHOTOS:
        shutil.copy(photo(name), samples)
    example = Example("DETR", folder / "detr.onnx", folder / "detr.json", samples, samples / DETR_PHOTOS[0])
    onnx.save(
        writer.model({"images": [1, 3, SIDE, SIDE]}, {"logits": [1, 100, 92], "boxes": [1, 100, 4]}), example.model
    )
    shutil.copyfile(hf_hub_download(DETR, "config.json"), example.labels)
    return example
