"""A detector and a default export of a ViT, rolled out in FP16."""

import os

import pytest

from jetfleet_server.demo import examples
from tests.support import models, pretrained
from tests.support.needs import downloaded


def verified_in_fp16(title, site, device):
    model = device.model(site.name)
    print("FIGURE", title, model["errors"], model["latency_ms"], "ms;", device.events("built")[0]["message"])
    assert (model["precision"], model["verdict"]) == ("fp16", "verified")
    assert model["error"] > 1e-4, "FP32 would be closer than this"


def test_detr_finds_the_cup(site, gpu_device, tmp_path):
    example, device = downloaded(pretrained.detr, tmp_path), gpu_device()
    site.deploy(example.model, "--fp16", "--task", "detr", "--labels", example.labels, "--samples", example.samples)
    verified_in_fp16("DETR", site, device)
    found = site.fleet.json("infer", device.id, site.name, pretrained.photo("coffee.png"))["predictions"]
    print("FIGURE", found)
    assert found[0]["label"] == "cup"
    assert found[0]["box"] == pytest.approx([171, 20, 409, 285], abs=5)


def test_a_generated_vit(site, gpu_device, tmp_path):
    device, samples = gpu_device(), models.npz(tmp_path, pixels=models.normal(8, 3, 32, 32))
    site.deploy(models.vision_transformer(tmp_path), "--fp16", "--samples", samples, "--max-batch", "4")
    verified_in_fp16("generated ViT", site, device)


def test_pytorchs_default_export_of_a_pretrained_vit(site, gpu_device, tmp_path):
    if not (model := os.environ.get("JETFLEET_TEST_VIT")):
        pytest.skip("set JETFLEET_TEST_VIT to an export of google/vit-base-patch16-224")
    example, device = downloaded(examples.pretrained, tmp_path), gpu_device()
    task = ("--task", "classification", "--labels", example.labels, "--mean", "0.5", "--std", "0.5")
    site.deploy(model, "--fp16", "--samples", example.samples, *task)
    verified_in_fp16("ViT-B/16", site, device)
    assert site.fleet.json("infer", device.id, site.name, example.picture)["predictions"][0]["label"] == "espresso"
