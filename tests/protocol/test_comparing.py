"""The ways in which a check passes a broken engine or refuses a good one, on pretrained models where they matter."""

import numpy as np
import onnx
import pytest
from PIL import Image

from jetfleet_client.vision.preprocessing import normalise
from jetfleet_protocol.compare import WrongOutput, compare
from jetfleet_protocol.images import open_image
from jetfleet_protocol.manifest import Comparator, Task
from jetfleet_protocol.samples import read_samples
from jetfleet_protocol.tensors import read_series
from jetfleet_server.demo import examples
from jetfleet_server.intake.half import to_fp16
from jetfleet_server.intake.reference import run_reference
from jetfleet_server.intake.samples import Sample
from jetfleet_server.modelfiles.tolerances import CALIBRATED, FLOAT, default_comparators
from tests.support import alterations, detectors, models, pretrained
from tests.support.intake import Pushed
from tests.support.needs import downloaded

pytestmark = [pytest.mark.xdist_group("pretrained"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


class Trial:
    """A pushed version, and what a device would make of other engines for it."""

    def __init__(self, model, **flags):
        self.model, pushed = model, Pushed(model, **flags)
        self.manifest = pushed.manifest
        self.samples = list(read_samples(pushed.path(self.manifest.proof.samples), self.manifest))
        self.expected = list(read_series(pushed.path(self.manifest.proof.expected)))

    def answers(self, model, samples=None):
        return run_reference(model, [Sample("", sample) for sample in samples or self.samples])

    def passes(self, answers, limits=None):
        task, comparators = self.manifest.task, self.manifest.proof.comparators
        if limits:
            comparators = default_comparators(task.kind, limits, self.expected[0], set(), real=True)
        try:
            print(compare(comparators, task, self.expected, answers))
        except WrongOutput as wrong:
            print(wrong)
            return False
        return True

    def with_colours_swapped(self):
        return self.answers(self.model, [{"images": s["images"][:, ::-1].copy()} for s in self.samples])


def trial_of(make, task, folder, **flags):
    example = downloaded(make, folder)
    trial = Trial(example.model, task=task, labels=example.labels, samples=example.samples, **flags)
    trial.example, trial.fp16 = example, trial.answers(alterations.rounded_to_fp16(example.model))
    return trial


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    # The limits were chosen on stretched pictures. docs/benchmarks.md says what INT8's limits do on cropped ones.
    return trial_of(examples.pretrained, "classification", tmp_path_factory.mktemp("resnet"), resize="stretch")


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    return trial_of(pretrained.detr, "detr", tmp_path_factory.mktemp("detr"))


@pytest.fixture(params=["resnet", "detr"])
def trial(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
def test_good_fp16_passes_though_allclose_would_refuse_it(trial):
    assert trial.passes(trial.fp16)
    pairs = list(zip(trial.expected, trial.fp16, strict=True))
    assert not all(np.allclose(got["logits"], wanted["logits"], rtol=0, atol=1e-2) for wanted, got in pairs)


@pytest.mark.slow
def test_good_fp16_passes_as_raw_tensors_too(detr):
    compare(default_comparators("raw", FLOAT, detr.expected[0], set(), True), Task(), detr.expected, detr.fp16)
    assert not detr.passes(detr.fp16[::-1])


@pytest.mark.slow
def test_good_int8_needs_limits_of_its_own(trial):
    answers = trial.answers(alterations.quantised(trial.model, trial.samples))
    assert trial.passes(answers, CALIBRATED)
    assert not trial.passes(answers)


def test_calibrated_int8_may_swap_unsure_classes_but_not_a_sure_one():
    def swapping_the_best_two(*shares):
        wanted = np.float32([[*shares, *[(1 - sum(shares)) / 20] * 20]])
        got = wanted[:, [1, 0, *range(2, wanted.shape[1])]]
        ranking = default_comparators("classification", CALIBRATED, {"y": wanted}, set(), real=True)[-1]
        return compare([ranking], Task(kind="classification"), [{"y": wanted}], [{"y": got}])

    assert swapping_the_best_two(0.53, 0.195, 0.087)["top-k"] == 0
    with pytest.raises(WrongOutput, match="best classes differ"):
        swapping_the_best_two(0.7, 0.1, 0.05)


@pytest.mark.slow
def test_swapped_colours_are_refused_even_under_int8s_limits(trial):
    answers = trial.with_colours_swapped()
    assert not trial.passes(answers)
    assert not trial.passes(answers, CALIBRATED)


@pytest.mark.slow
def test_cosine_would_pass_swapped_colours(resnet):
    pairs = zip(resnet.expected, resnet.with_colours_swapped(), strict=True)
    units = [[side["logits"][0] / np.linalg.norm(side["logits"]) for side in pair] for pair in pairs]
    assert np.median([wanted @ got for wanted, got in units]) > 0.99


@pytest.mark.slow
def test_a_zeroed_layer_is_refused_even_under_int8s_limits(trial):
    names = [t.name for t in onnx.load(trial.model).graph.initializer if t.name.endswith("conv2.weight")]
    for name in names if len(names) < 10 else names[5:6]:
        answers = trial.answers(alterations.with_zeroed(trial.model, name))
        assert not trial.passes(answers), name
        assert not trial.passes(answers, CALIBRATED), name


@pytest.mark.slow
def test_a_quantised_graph_is_its_own_reference(resnet):
    example, model = resnet.example, alterations.quantised(resnet.model, resnet.samples)
    quantised = Trial(model, task="classification", samples=example.samples)
    assert quantised.manifest.recipe.precision == "int8"
    np.testing.assert_array_equal(quantised.expected[0]["logits"], resnet.answers(model)[0]["logits"])
    assert quantised.passes(quantised.answers(alterations.rounded_to_fp16(model)))
    assert not quantised.passes(quantised.with_colours_swapped())


@pytest.mark.slow
def test_another_resize_alone_would_use_up_the_tolerance_so_devices_get_tensors(resnet):
    settings, samples = resnet.manifest.task.preprocessing, []
    for path in sorted(resnet.example.samples.iterdir()):
        with path.open("rb") as file:
            pixels = np.asarray(Image.fromarray(open_image(file, "")).resize((224, 224), Image.Resampling.BICUBIC))
        samples.append({"images": normalise(pixels.transpose(2, 0, 1)[None], settings, "float32")})
    pairs = zip(resnet.answers(resnet.model, samples), resnet.expected, strict=True)
    assert np.median([models.relative_error(got["logits"], wanted["logits"]) for got, wanted in pairs]) > 0.01
    assert resnet.manifest.proof.samples.size < sum(sample["images"].nbytes for sample in resnet.samples) / 4


@pytest.mark.slow
def test_noise_misses_an_overflow_that_photographs_find_and_so_does_the_cpu(resnet, tmp_path):
    """The first convolution is made louder, until photographs just overflow; its batch normalisation undoes that."""
    model = onnx.load(resnet.model)
    model.graph.output.append(onnx.ValueInfoProto(name="conv_0"))
    onnx.save(model, tmp_path / "probed.onnx")
    model.graph.output.pop()
    gain = 1.2 * 65504 / max(np.abs(answer["conv_0"]).max() for answer in resnet.answers(tmp_path / "probed.onnx"))
    for tensor in model.graph.initializer:
        factor = {"conv1.weight": gain, "bn1.running_mean": gain, "bn1.weight": 1 / gain}.get(tensor.name)
        if factor:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(factor), tensor.name)
            )
    onnx.save(model, path := tmp_path / "loud.onnx")
    onnx.save(to_fp16(model, 0), tmp_path / "half.onnx")
    on_noise, on_photos = (
        Trial(path, task="classification"),
        Trial(path, task="classification", samples=resnet.example.samples),
    )
    overflowing = alterations.rounded_to_fp16(path)
    assert on_noise.passes(on_noise.answers(overflowing))
    assert not on_noise.manifest.proof.real
    assert not on_photos.passes(on_photos.answers(overflowing))
    assert on_photos.passes(on_photos.answers(tmp_path / "half.onnx")), "so only a device can find it"


@pytest.mark.parametrize("task", ["raw", "declared"])
@pytest.mark.parametrize("family", ["yolov5", "yolov8"])
def test_zeroed_scores_are_refused_though_one_norm_would_pass_them(family, task, tmp_path):
    good = detectors.OUTPUTS[family]["output0"]
    trial = Trial(models.answering(tmp_path, {"o": good}), task=family if task == "declared" else task)
    silent = good.copy()
    (silent[..., 4:] if family == "yolov5" else silent[:, 4:])[:] = 0
    assert models.relative_error(silent, good) < 0.02
    assert trial.passes([{"o": np.float32(np.float16(good))}] * 2)
    assert not trial.passes([{"o": silent}] * 2)


@pytest.mark.slow
def test_detrs_boxes_ranked_by_score_match_in_any_order_and_not_when_moved_or_relabelled(detr, tmp_path):
    def ranked(answer):
        shares = np.exp(answer["logits"][0]) / np.exp(answer["logits"][0]).sum(axis=1, keepdims=True)
        centres, halves = answer["boxes"][0, :, :2] * 480, answer["boxes"][0, :, 2:] * 240
        rows = np.column_stack([centres - halves, centres + halves, shares[:, :-1].max(1), shares[:, :-1].argmax(1)])
        return {"o": np.float32(rows[np.argsort(-rows[:, 4])])[None]}

    trial = Trial(models.answering(tmp_path, ranked(detr.expected[0]), (1, 3, 480, 480)), task="yolo-e2e")
    trial.expected, good = list(map(ranked, detr.expected)), list(map(ranked, detr.fp16))
    assert max(models.relative_error(g["o"], e["o"]) for g, e in zip(good, trial.expected, strict=True)) > 0.1
    assert trial.passes(good)
    for change in ([60, 0, 60, 0, 0, 0], [0, 0, 0, 0, 0, 1], [0, 0, 0, 0, -1, 0]):
        assert not trial.passes([{"o": answer["o"] + np.float32(change)} for answer in good])


def test_integers_are_exact_but_a_large_argmax_may_flip_a_few_ties(tmp_path):
    def trial_and_answers(size):
        nodes = [models.node("ArgMax", ["x"], ["y"], axis=0)]
        trial = Trial(models.save(tmp_path, nodes, {"x": [2, size]}, {"y": ("int64", [1, size])}))
        return trial, [{"y": answer["y"] ^ (np.arange(size) == 0)} for answer in trial.expected]

    small, large = trial_and_answers(500), trial_and_answers(5000)
    assert not small[0].passes(small[1])
    assert large[0].passes(large[1])


def test_an_unknown_comparator_fails_the_check():
    with pytest.raises(WrongOutput, match="must be upgraded"):
        compare([Comparator(kind="masks", output="y", limit=1)], Task(), [{"y": np.ones(1)}], [{"y": np.ones(1)}])
