"""A published model is fed and trained as its publisher means it to be."""

import numpy as np
import pytest
import timm
import torch
from datasets_for_tests import encode, picture
from runs_for_tests import StopAt, read
from small_models import plain

import headrace

SIZES = [(61, 47), (40, 90), (333, 100)]
SHORT = {"epochs": 1, "device": "cpu", "workers": 0, "precision": "32.32"}


@pytest.mark.parametrize("kernel", ["on", "off"])
@pytest.mark.parametrize(
    "name",
    [
        "resnet18.a1_in1k",
        "convnext_base.fb_in22k_ft_in1k_384",
        "vit_medium_patch16_gap_384.sw_in12k_ft_in1k",
        "deepseek_vit_412m.deepseek_v4_1_flash",
        "vit_base_patch16_sapiens2.fb",
        "volo_d4_448.sail_in1k",
    ],
)
def test_validation_crops_as_timm_does(name, kernel, tmp_path, monkeypatch):
    """Centre; squash, whole and cropped; border; an oblong input; and a crop_pct over 1."""
    if name not in timm.list_pretrained():
        pytest.skip("this timm lacks the model")
    monkeypatch.setenv("HEADRACE_KERNEL", kernel)
    (tmp_path / "set/val/a").mkdir(parents=True)
    images = [picture(0, size) for size in SIZES]
    for number, image in enumerate(images):
        image.save(f"set/val/a/{number}.png")
    published = timm.data.resolve_data_config(pretrained_cfg=vars(timm.get_pretrained_cfg(name)))
    theirs = timm.data.create_transform(**published, normalize=False)
    config = headrace.load_config(model=name, pretrained=True, data_path="set", workers=0)
    ours = torch.cat([b[0] for b in headrace.get_data(config, train=False, return_remaining=True)])
    torch.testing.assert_close(ours, torch.stack([*map(theirs, images)]), atol=1, rtol=0)


@pytest.mark.parametrize("mode", ["squash", "border"])
def test_a_run_keeps_its_crop_mode(photos, mode):
    settings = {"image_size": 32, "crop_ratio": 0.8, "crop_mode": mode, **SHORT}
    run = headrace.fit(model=plain(3), data_path=photos, **settings)
    model, image = headrace.load_model(run.path), picture(0)
    theirs = timm.data.create_transform(32, crop_pct=0.8, crop_mode=mode)(image)
    torch.testing.assert_close(model.pipeline(image), theirs, atol=0.02, rtol=0)
    found = model.module(theirs[None]).softmax(1).detach()
    np.testing.assert_allclose(model.predict(image), found, atol=1e-3)


def test_a_pretrained_module_is_trained_as_it_is_by_name(photos):
    module = timm.create_model("test_vit", num_classes=3, img_size=32)
    torch.save({k: v for k, v in module.state_dict().items() if "head" not in k}, "vit.pt")
    by_name = {"model": "test_vit", "weights": "vit.pt", "image_size": 32}
    headrace.fit("finetune", data_path=photos, run_dir="named", **by_name, **SHORT)
    given = {"data_path": photos, "run_dir": "given", "callbacks": [StopAt(2)], **SHORT}
    headrace.fit("finetune", model=module, **given)
    again = timm.create_model("test_vit", num_classes=3, img_size=32)
    headrace.fit("finetune", model=again, resume=True, **given)
    assert read("given")["settings"]["lr"] == 2.5e-5 and read("given")["settings"]["linear_probe"]
    assert read("given")["preprocessing"] == read("named")["preprocessing"]
    torch.testing.assert_close(read("given")["model"], read("named")["model"])


def test_a_module_that_is_new_is_trained_from_scratch(photos):
    vit = timm.create_model("test_vit", num_classes=3, img_size=32)
    for name, given in {"a": {"model": plain(3)}, "b": {"model": vit, "pretrained": False}}.items():
        headrace.fit("finetune", data_path=photos, run_dir=name, image_size=32, **given, **SHORT)
        found = read(name)["settings"]
        assert (found["lr"], found["linear_probe"], found["frozen_batchnorm"]) == (4e-4, 0, 0)


def saved(kind, processor=None, **settings):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=16, **shape, **settings)
    backbone = transformers.AutoModel.from_config(config).eval()
    backbone.save_pretrained("tiny")
    processor = processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained("tiny")
    return backbone, processor


def probed(photos, tmp_path):
    run = headrace.fit("probe", model=str(tmp_path / "tiny"), data_path=photos, workers=0)
    return headrace.load_model(run.path, precision="32.32")


def test_a_masked_autoencoder_sees_every_patch(photos, tmp_path):
    backbone, processor = saved("vit_mae", image_size=32)
    model, image = probed(photos, tmp_path), picture(0, (32, 32))
    backbone.config.mask_ratio = 0.0
    hidden = backbone(**processor(image, return_tensors="pt")).last_hidden_state.detach()
    expected = torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1)
    np.testing.assert_allclose(model.embed(encode(image, "PNG")), expected, atol=1e-4)
    np.testing.assert_array_equal(model.heat_map(image).heat, model.heat_map(image).heat)


@pytest.mark.slow
def test_a_masked_autoencoder_resumes_exactly(photos, tmp_path):
    saved("vit_mae", image_size=32)
    given = {"model": str(tmp_path / "tiny"), "pretrained": True, "data_path": photos, **SHORT}
    headrace.fit(run_dir="whole", micro_batch_size=8, **given)
    for resume in (False, True):
        headrace.fit(run_dir="run", micro_batch_size=8, resume=resume, callbacks=StopAt(2), **given)
    torch.testing.assert_close(read("run")["model"], read("whole")["model"], atol=0, rtol=0)


def test_naflex_gets_its_patches_as_from_its_own_processor(photos, tmp_path):
    processor = pytest.importorskip("transformers").Siglip2ImageProcessor
    own = processor(patch_size=8, max_num_patches=16)
    backbone, _ = saved("siglip2_vision_model", own, num_patches=16)
    image = picture(0, (32, 32))
    expected = backbone(**own(image, return_tensors="pt")).pooler_output.detach()
    np.testing.assert_allclose(probed(photos, tmp_path).embed(image), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["pixtral", "timesformer", "vilt", "videomae"])
def test_a_backbone_that_needs_more_than_images_is_refused(photos, tmp_path, kind):
    saved(kind, image_size=32)
    with pytest.raises(headrace.HeadraceError, match="does not work on a plain batch of images"):
        probed(photos, tmp_path)
