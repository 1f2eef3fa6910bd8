"""Exports of models that take one image at a time, and of what else the recipes can train."""

import copy

import numpy as np
import pytest
import torch
import torchvision
from datasets_for_tests import SHARED, multi_label_set, needs_shared
from PIL import Image
from runs_for_tests import quick

import headrace
from headrace.export.verification.detections import DetectionJudge

onnx = pytest.importorskip("onnx")
NAMES = ["0.boxes", "0.labels", "0.scores", "0.masks"]
TOLERANCE = {"boxes": 0.1, "scores": 0.005, "labels": 1e-5, "masks": 0.4}
QUICKLY = {"candidates": ["onnxruntime"], "measure_time": 0.1, "batch_sizes": [1]}


def verdict(change, threshold=0.05, caps=()):
    boxes = np.array([[100, 100, 200, 200], [10, 10, 50, 50], [300, 10, 350, 60]], np.float32)
    rows = [
        boxes,
        np.array([1, 2, 1]),
        np.array([0.9, 0.7, 0.052], np.float32),
        np.zeros((3, 1, 4, 4), np.float32),
    ]
    tolerances = [TOLERANCE[name[2:]] for name in NAMES]
    return (
        DetectionJudge([rows], NAMES, tolerances, [0.05] * 4, [threshold], caps)
        .verdict([change(copy.deepcopy(rows))], False)
        .reason
    )


def altered(output, row, amount):
    def change(rows):
        rows[output][row] += amount
        return rows

    return change


def test_rows_are_matched_and_planted_faults_are_rejected():
    assert verdict(lambda rows: [each[::-1] for each in rows]) is None
    assert verdict(lambda rows: [each[:2] for each in rows]) is None  # it lay at the threshold
    assert verdict(altered(0, 0, 0.05)) is None
    for row in (0, 2):
        assert "0.boxes" in verdict(altered(0, row, 1)) and "0.labels" in verdict(
            altered(1, row, 1)
        )
    assert "0.masks" in verdict(altered(3, 1, 0.5))
    assert "row 0" in verdict(lambda rows: [each[1:] for each in rows])
    assert "extra" in verdict(lambda rows: [each[[0, 0, 1, 2]] for each in rows])


def test_the_last_detection_may_be_another_only_at_the_threshold_or_the_cap():
    elsewhere = altered(0, 2, 500)
    assert verdict(elsewhere) is None and verdict(elsewhere, 0.01, caps=[3]) is None
    assert "row 2" in verdict(elsewhere, 0.01) and "row 2" in verdict(elsewhere, 0.01, caps=[100])
    assert "not finite" in verdict(altered(0, 2, np.nan))


class Finds(torch.nn.Module):
    def forward(self, images):
        scores = images.flatten()
        return {"scores": scores[scores > 0.9]}


def test_outputs_that_are_all_empty_verify_nothing():
    with pytest.raises(headrace.HeadraceError, match="verify nothing"):
        headrace.optimize_model(Finds(), [torch.zeros(1, 3, 4, 4)] * 3, **QUICKLY)


@pytest.mark.slow
def test_mask_r_cnn_is_exported_verified_and_reopened():
    torch.manual_seed(0)
    small = {
        "min_size": 96,
        "max_size": 96,
        "box_detections_per_img": 10,
        "rpn_post_nms_top_n_test": 20,
    }
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=3, **small
    ).eval()
    images = list(torch.rand(6, 1, 3, 96, 96))
    headrace.optimize_model(model, images, tolerance=TOLERANCE, **QUICKLY).save("out")
    served = headrace.load_optimized("out")
    assert [row["verified"] for row in served.report["candidates"]] == [True, True]
    with torch.no_grad():
        expected = [model(image) for image in images]
    torch.testing.assert_close([served(image) for image in images], expected, atol=1e-2, rtol=0)
    assert any(len(each[0]["boxes"]) for each in expected)
    with pytest.raises(headrace.HeadraceError, match="batch of 1"):
        served(torch.rand(2, 3, 96, 96))


@pytest.mark.slow
@needs_shared
def test_detr_with_its_real_weights():
    transformers = pytest.importorskip("transformers")
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    pipeline = headrace.get_preprocessing_pipeline(False, 160)
    files = sorted((SHARED / "data/imagenet-photos").glob("*/*/*"))[:4]
    images = [pipeline(Image.open(file).convert("RGB"))[None] for file in files]
    served = headrace.optimize_model(model, images, **QUICKLY)
    assert served.report["model_onnx"]["verified"]
    torch.testing.assert_close(
        served(images[0])["pred_boxes"], model(images[0]).pred_boxes.detach(), atol=1e-3, rtol=0
    )


@pytest.mark.slow
def test_a_multi_label_vit_on_padded_rectangles_is_exported_in_int8_and_can_teach(cli):
    settings = quick(
        multi_label_set(),
        model="test_vit",
        image_size="32x48",
        resize_mode="pad",
        linear_probe=True,
        epochs=0,
    )
    run = headrace.fit(**settings)
    flags = ["--candidates", "onnxruntime-int8", "--measure-time", 0.1, "--json"]
    report = cli("export", "--checkpoint", "run", "--output", "out", *flags).json
    assert report["original_top1"] == pytest.approx(run.summary["best"]["mean_average_precision"])
    assert [row["verified"] for row in report["candidates"]] == [True, True]
    served, source = headrace.load_model("out"), headrace.open_dataset("set", "validation")
    np.testing.assert_allclose(
        served.predict(source), headrace.load_model("run").predict(source), atol=0.1
    )
    assert served.multi_label and served.evaluate()["samples"] == 16
    graph = onnx.load("out/model.onnx").graph  # TensorRT takes uint8 into nothing else
    assert {node.op_type for node in graph.node if "images" in node.input} == {"Cast"}
    student = quick("set", "student", teacher="out", image_size="16x24")
    assert headrace.fit(**student).summary["steps"] == 12
