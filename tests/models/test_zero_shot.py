"""A SigLIP or CLIP model classifies by class names, as Transformers' own forward pass does."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from browser_for_tests import cards_of
from datasets_for_tests import CLASSES, picture
from runs_for_tests import StopAt, assert_same_run, quick, read

import headrace
from headrace.errors import DatasetError, SettingsError

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<pad>", "<unk>", "a", "photo", "of", ".", "polar", "bear", *map(str.lower, CLASSES)]


def save_model(kind, folder):
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape["intermediate_size"] = 16
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 5}
    text = {**shape, **special, "vocab_size": len(WORDS), "max_position_embeddings": 12}
    vision = {**shape, "image_size": 32, "patch_size": 8}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():  # so that its answers depend on the image
        torch.nn.init.normal_(parameter, std=1.0 if parameter.ndim > 1 else 0.01)
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.reset_parameters()
    model.logit_scale.data.fill_(3)
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return model, tokenizer, processor


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    save_model("clip", folder)
    return folder


@pytest.fixture
def loose(photos):
    Path("loose").mkdir()
    for file in photos.glob("train/*/*"):
        shutil.copy(file, "loose")
    return sorted(Path("loose").iterdir())


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_its_probabilities_are_the_published_models(kind, tmp_path):
    published, tokenizer, processor = save_model(kind, tmp_path)
    images = [picture(n, (32, 32), tint=n) for n in range(3)]
    prompts = ["a photo of a polar bear.", f"a photo of a {CLASSES[0].lower()}."]
    tokens = tokenizer(prompts, padding="max_length", max_length=12, return_tensors="pt")
    logits = published(**tokens, **processor(images, return_tensors="pt")).logits_per_image
    model = headrace.load_model(tmp_path, classes=["Polar_Bear", CLASSES[0]], precision="32.32")
    assert model.classes == ["Polar_Bear", CLASSES[0]]
    np.testing.assert_allclose(model.predict(images), logits.softmax(1).detach(), atol=1e-4)
    assert model.heat_map(images[0]).heat.any()


def test_the_commands_take_classes(clip, photos, cli):
    named = "--model", clip, "--pretrained", "--classes", *reversed(CLASSES), "--json"
    found = cli("predict", photos / "validation", *named).json["predictions"]
    right = sum(each["top"][0]["class"] == Path(each["file"]).parent.name for each in found)
    assert cli("validate", "--data-path", photos, *named).json["top1_correct"] == right


@pytest.mark.parametrize(
    ("model", "classes", "message"),
    [
        ("resnet18", ["a", "b"], "reads text as well as images"),
        (".", ["a", "b"], "reads text as well as images"),
        (None, ["a"], "two or more"),
        (None, ["a", "b", "A"], "two or more"),
    ],
)
def test_what_cannot_be_zero_shot_is_refused(clip, model, classes, message):
    with pytest.raises(SettingsError, match=message):
        headrace.load_model(model or clip, classes=classes)


def test_it_teaches_a_student_on_a_folder_with_no_labels(clip, loose):
    teacher = headrace.load_model(clip, classes=CLASSES)
    answers = teacher.predict(loose).argmax(1)
    taught = {"teacher": clip, "classes": CLASSES, "holdout": 0.25}
    run = headrace.fit(**quick("loose", "whole", **taught))
    assert read("whole")["teacher_labels"].tolist() == answers.tolist()
    assert headrace.load_model(run.path).classes == list(CLASSES)
    assert "agrees with it" in run.summary["warnings"][0]
    with pytest.raises(DatasetError, match="only its teacher's labels"):
        headrace.load_model(run.path).evaluate()
    with pytest.raises(SettingsError, match="Give the run as --weights"):
        headrace.fit(continue_from=run.path)
    Path("loose").rename("moved")
    headrace.fit(**quick(None, unlabeled_path="moved", **taught), callbacks=StopAt(3))
    headrace.fit(run_dir="run", resume=True)
    assert_same_run("run", "whole")


def test_any_teacher_labels_such_a_folder(measured, loose):
    numbers = {"task": "regression", "label_column": "price", "epochs": 1}
    headrace.fit(**quick(measured, "teacher", **numbers))
    headrace.fit(**quick("loose", teacher="teacher", epochs=1))
    expected = headrace.load_model("teacher").predict(loose)
    np.testing.assert_allclose(read("run")["teacher_labels"], expected, atol=500)  # rounded
    assert headrace.load_model("run").task == "regression"


@pytest.mark.slow
def test_it_and_its_student_can_be_exported(clip, loose, cli):
    pytest.importorskip("onnxruntime")
    brief = "--candidates", "onnxruntime", "--measure-time", 0.01, "--batch-sizes", 1
    named = "--model", clip, "--pretrained", "--classes", *CLASSES
    cli("export", *named, "--data-path", "loose", "--output", "teacher", *brief)
    expected = headrace.load_model(clip, classes=CLASSES).predict(loose)
    np.testing.assert_allclose(headrace.load_model("teacher").predict(loose), expected, atol=1e-4)
    headrace.fit(**quick("loose", teacher="teacher", epochs=1))
    cli("export", "--checkpoint", "run", "--output", "student", *brief)
    assert headrace.load_model("student").classes == list(CLASSES)


def test_suggest_proposes_its_answers_and_does_without_them_if_it_must(clip, loose, caplog):
    small = {"model": quick("")["model"], "pretrained": False, "image_size": 16, "output": "p.html"}
    files = headrace.suggest("loose", 6, classes=CLASSES, zero_shot_model=str(clip), **small)
    answers = headrace.load_model(clip, classes=CLASSES).predict(files).argmax(axis=1)
    assert [card["proposal"] for card in cards_of("p.html")] == [[CLASSES[n]] for n in answers]
    headrace.suggest("loose", 6, classes=CLASSES, zero_shot_model="loose", **small)
    assert "No labels are proposed" in caplog.text and len(cards_of("p.html")) == 6
