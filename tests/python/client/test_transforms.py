"""The transforms inside the pipelines of torchvision and Albumentations."""

import copy
import pickle
import sys
from collections import namedtuple

import numpy as np
import pytest
import slideaug
import torch
from PIL import Image
from program import run_tool
from test_masks import create_coordinate_tile, sample_mask
from torch.utils.data import DataLoader

albumentations = pytest.importorskip("albumentations")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
v2 = pytest.importorskip("torchvision.transforms.v2")
AlbumentationsStylize = pytest.importorskip("slideaug.albumentations").Stylize

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*use of fork.*may lead to deadlocks"
)

TILE = create_coordinate_tile(24, 32)
MASK = np.arange(24 * 32, dtype=np.int32).reshape(24, 32) - 100
TENSOR, MASK_TENSOR = torch.from_numpy(TILE).permute(2, 0, 1).contiguous(), torch.from_numpy(MASK)
BOXES = tv_tensors.BoundingBoxes([[1, 2, 9, 8]], format="XYXY", canvas_size=(24, 32))
Pair = namedtuple("Pair", "image mask")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def assert_aligned(tile, mask):
    """Asserts that TILE and MASK have undergone the same geometry, which is not the identity."""
    if isinstance(tile, torch.Tensor):
        tile = v2.functional.to_dtype(tile, torch.uint8, scale=True).permute(1, 2, 0)
    np.testing.assert_array_equal(mask, sample_mask(MASK, np.asarray(tile)))
    assert not np.array_equal(mask, MASK)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        (tv_tensors.Image(TENSOR), tv_tensors.Mask(MASK)),
        (TENSOR / 255, tv_tensors.Mask(MASK)),
        (TENSOR, MASK_TENSOR),
        (Image.fromarray(TILE), tv_tensors.Mask(MASK)),
        (Image.fromarray(TILE), Image.fromarray(MASK)),
        (TILE, MASK),
    ],
)
def test_v2_sample_keeps_its_structure_and_types(image, mask):
    transform = v2.Compose([slideaug.Stylize(view="warp"), v2.Identity()])
    label = torch.tensor([0.0, 1.0, 0.0])
    assert type(transform(image)) is type(image)
    assert transform(image, label)[1] is label
    nested = transform({"id": "a", "target": {"masks": [mask], "label": label}, "image": image})
    assert (nested["id"], nested["target"]["label"] is label) == ("a", True)
    for result in (
        transform(image, mask),
        transform([image, mask]),
        transform(Pair(image, mask))._asdict().values(),
        (nested["image"], nested["target"]["masks"][0]),
    ):
        assert list(map(type, result)) == [type(image), type(mask)]
        assert_aligned(*result)


def test_images_of_a_sample_share_a_draw_and_tiles_of_a_list_do_not():
    transform, image = slideaug.Stylize(view="composed"), tv_tensors.Image(TENSOR)
    assert torch.equal(*transform(image, image))
    assert not torch.equal(*transform([TENSOR, TENSOR]))


def test_each_tile_of_a_batch_has_its_own_draw_and_decision(device):
    transform = slideaug.Stylize(slideaug.Engine(device=device), p=0.25, view="warp")
    images = tv_tensors.Image(TENSOR.expand(200, -1, -1, -1), device=device)
    masks = tv_tensors.Mask(MASK_TENSOR.expand(200, 2, -1, -1), device=device)
    images, masks = (values.cpu() for values in transform(images, masks))
    is_augmented = (images != TENSOR).flatten(1).any(1)
    assert 30 < is_augmented.sum() == len(images[is_augmented].unique(dim=0)) < 70
    assert (masks[~is_augmented] == MASK_TENSOR).all()
    for image, planes in zip(images[is_augmented], masks[is_augmented], strict=True):
        assert_aligned(image, planes[1])
    assert 30 < sum(tile is not TILE for tile in transform([TILE] * 200)) < 70


def test_photometric_view_returns_masks_and_coordinates_unchanged():
    targets = (tv_tensors.Mask(MASK), BOXES)
    image, *results = slideaug.Stylize(view="stain+blur")(TENSOR, *targets)
    assert not torch.equal(image, TENSOR) and list(map(id, results)) == list(map(id, targets))
    transform = albumentations.Compose(
        [AlbumentationsStylize(view="stain+blur")], keypoint_params={"format": "xy"}
    )
    result = transform(image=TILE, mask=MASK, keypoints=np.float32([[3, 4]]))
    np.testing.assert_equal((result["mask"], result["keypoints"]), (MASK, [[3, 4]]))
    assert not np.array_equal(result["image"], TILE)


@pytest.mark.parametrize(
    ("sample", "options", "expected_message"),
    [
        ((TENSOR, BOXES), {}, "with BoundingBoxes requires a view without"),
        ((TENSOR, tv_tensors.KeyPoints([[1, 2]], canvas_size=(24, 32))), {}, "with KeyPoints"),
        ((TENSOR, {"boxes": torch.ones(1, 4)}), {}, "with 'boxes'"),
        ((TENSOR, tv_tensors.Mask(MASK.T)), {}, r"mask must have the size.*got \(32, 24\)"),
        ((TENSOR[None], tv_tensors.Mask(MASK)), {}, "mask must have the size and tile count"),
        ((TENSOR, TENSOR), {}, "can be an image or a mask"),
        ((tv_tensors.Image(TENSOR), Image.new("RGB", (8, 8))), {}, "must have one size"),
        (tv_tensors.Video(TENSOR[None]), {}, "got a tv_tensors.Video"),
        ((tv_tensors.Mask(MASK), 1), {}, r"must contain an RGB image.*got Mask\(24, 32\), int"),
        ((TILE, MASK.astype(object)), {"p": 1}, "mask dtype must be"),
        ((TILE, MASK), {"output_size": 8}, "with masks requires output_size=None; got 8"),
        (TILE[None], {"output_size": 8}, "either p=1 or output_size=None"),
    ],
)
def test_sample_that_cannot_be_transformed_is_rejected(sample, options, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        slideaug.Stylize(**{"p": 0, "view": "warp"} | options)(sample)


def test_albumentations_targets_share_one_draw():
    transform = albumentations.Compose(
        [AlbumentationsStylize(view="warp")],
        additional_targets={"second_image": "image", "second_mask": "mask"},
        strict=True,
        seed=0,
    )
    channels = np.stack([MASK, -MASK], -1)
    targets = {"images": [TILE] * 2, "second_image": TILE / np.float32(255), "mask": MASK}
    targets |= {"second_mask": channels, "masks": [MASK, -MASK], "mask3d": channels[None]}
    result = transform(image=TILE, **targets)
    image, mask = result["image"], result["mask"]
    assert_aligned(image, mask)
    np.testing.assert_equal(result["images"], [image, image])
    np.testing.assert_allclose(result["second_image"] * 255, image, atol=1e-3)
    np.testing.assert_equal(result["masks"], [mask, -mask])
    np.testing.assert_equal(result["second_mask"], np.stack([mask, -mask], -1))
    np.testing.assert_equal(result["mask3d"][0], result["second_mask"])
    assert transform(image=TILE, masks=np.empty((0, 24, 32), bool))["masks"].shape == (0, 24, 32)


def test_albumentations_rejects_targets_that_cannot_follow():
    transform = AlbumentationsStylize(view="rotation")
    for options in ({"bbox_params": {"format": "coco"}}, {"keypoint_params": {"format": "xy"}}):
        with pytest.raises(ValueError, match="requires a view without the steps"):
            albumentations.Compose([albumentations.OneOf([transform])], **options)
    for name in ("bboxes", "keypoints"):
        with pytest.raises(ValueError, match=f"a sample with {name} requires"):
            transform(image=TILE, **{name: np.ones((1, 4))})
    with pytest.raises(ValueError, match=r"height and width, \(24, 32\); got shape \(32, 24\)"):
        transform(image=TILE, mask=MASK.T)
    with pytest.raises(AttributeError, match=r"use slideaug\.albumentations\.Stylize"):
        albumentations.Compose([slideaug.Stylize()])


def test_albumentations_probabilities_are_independent():
    transforms = [AlbumentationsStylize(p=0.5, view=view) for view in ("warp", "stain")]
    pipeline = albumentations.Compose(transforms, save_applied_params=True, seed=0)
    counts = [len(pipeline(image=TILE)["applied_transforms"]) for _ in range(400)]
    np.testing.assert_allclose(np.bincount(counts), [100, 200, 100], atol=30)


def test_albumentations_pipeline_is_copied_saved_and_replayed(tmp_path):
    def apply_pipeline(pipeline):
        return [pipeline(image=TILE, mask=MASK) for _ in range(8)]

    transform = AlbumentationsStylize(p=0.7, view="composed")
    pipeline = albumentations.Compose([transform], seed=1)
    albumentations.save(pipeline, tmp_path / "pipeline.json")
    (loaded := albumentations.load(tmp_path / "pipeline.json")).set_random_seed(1)
    copies = (pickle.loads(pickle.dumps(pipeline)), copy.deepcopy(pipeline), loaded)
    expected = apply_pipeline(pipeline)
    np.testing.assert_equal(list(map(apply_pipeline, copies)), [expected] * 3)

    transform = AlbumentationsStylize(slideaug.Engine(device="cpu"), view="warp")
    result = albumentations.ReplayCompose([transform])(image=TILE)
    replayed = albumentations.ReplayCompose.replay(result["replay"], image=TILE, mask=MASK)
    assert_aligned(result["image"], replayed["mask"])


class SegmentationDataset:
    """Each item has a sample from torchvision's pipeline and one from Albumentations'."""

    def __init__(self):
        self.v2_pipeline = v2.Compose([slideaug.Stylize(view="warp")])
        self.pipeline = albumentations.Compose([AlbumentationsStylize(view="warp")], seed=0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.v2_pipeline(TILE, MASK), tuple(self.pipeline(image=TILE, mask=MASK).values())


def load_masks(epoch_count, **options):
    torch.manual_seed(0)
    loader = DataLoader(SegmentationDataset(), None, collate_fn=list, **options)
    samples = [sample for _ in range(epoch_count) for item in loader for sample in item]
    for sample in samples:
        assert_aligned(*sample)
    return np.stack([mask for _, mask in samples])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
    ],
)
def test_draws_differ_between_calls_workers_epochs_and_ranks(options, monkeypatch):
    masks = load_masks(2, **options)
    np.testing.assert_array_equal(load_masks(2, **options), masks)
    monkeypatch.setenv("RANK", "1")
    assert len(np.unique([*masks, *load_masks(2, **options)], axis=0)) == 2 * 2 * 4 * 2


def test_spawned_worker_equals_forked_worker():
    np.testing.assert_array_equal(
        *(load_masks(1, num_workers=1, multiprocessing_context=name) for name in ("spawn", "fork"))
    )


def test_photometric_transform_with_client_imports_no_framework(server):
    program = (
        "import sys, numpy, slideaug; from slideaug import *;"
        "transform = Stylize(Client(sys.argv[1]), view='stain');"
        "transform(numpy.zeros((8, 8, 3), 'uint8'), numpy.zeros((8, 8), int));"
        "print({'torch', 'torchvision', 'albumentations'} & set(sys.modules))"
    )
    assert run_tool(sys.executable, "-c", program, server.address) == "set()\n"
