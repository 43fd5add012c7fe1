"""Small inputs for the manual: real ones with SLIDEAUG_TEST_DATA, and otherwise synthetic ones."""

import csv
import os
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from images import write_images
from PIL import Image, ImageOps
from program import REPOSITORY_ROOT

DATA_DIRECTORY = Path(path) if (path := os.environ.get("SLIDEAUG_TEST_DATA")) else None

FEATURE_COUNT = 192
LABELS = ("LUAD", "LUSC")
PATIENTS_PER_SITE = 4
COHORT_SITE_COUNT = 12
REFERENCE_SITE_COUNT = 6
SLIDE_COUNT = 20

RESNET18_REPOSITORY = "timm/resnet18.a1_in1k"
SHORT_STUDY_FLAGS = "--epochs 2 --repeats 1"


class Bag(NamedTuple):
    slide_id: str
    case_id: str
    site: str
    label: str
    rows: np.ndarray


def write_table(path, columns, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *rows])


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def _read_lung_bags(site_count):
    torch = pytest.importorskip("torch")
    patients = {label: defaultdict(dict) for label in LABELS}
    for row in read_table(DATA_DIRECTORY / "bags/lung/labels.csv"):
        patients[row["label"]][row["site"]][row["case_id"]] = row["slide_id"].removesuffix(".svs")
    for index in range(site_count):
        label = LABELS[index % 2]
        sites = [site for site, ids in patients[label].items() if len(ids) >= PATIENTS_PER_SITE]
        site = sites[index // 2]
        for case_id, slide_id in list(patients[label][site].items())[:PATIENTS_PER_SITE]:
            rows = torch.load(DATA_DIRECTORY / f"bags/lung/pt_files/{slide_id}.pt").numpy()
            yield Bag(slide_id, case_id, site, label, rows)


def _generate_bags(site_count):
    rng = np.random.default_rng(0)
    axes = rng.normal(size=(12, FEATURE_COUNT))
    for index in range(site_count):
        site, site_offset = f"{index:02}", 0.3 * rng.normal(size=len(axes))
        site_offset[0] = 2 * (index % 2)
        for patient_index in range(PATIENTS_PER_SITE):
            rows = (rng.normal(size=(24, len(axes))) + site_offset) @ axes
            rows = (rows + 0.1 * rng.normal(size=rows.shape)).astype(np.float32)
            case_id = f"TCGA-{site}-{patient_index:04}"
            yield Bag(f"{case_id}-01Z-00-DX1", case_id, site, LABELS[index % 2], rows)


@cache
def get_lung_bags():
    """Returns the bags of a cohort and those of a reference. Each site has a single label."""
    create_bags = _read_lung_bags if DATA_DIRECTORY else _generate_bags
    bags = list(create_bags(COHORT_SITE_COUNT + REFERENCE_SITE_COUNT))
    cohort_size = COHORT_SITE_COUNT * PATIENTS_PER_SITE
    return bags[:cohort_size], bags[cohort_size:]


def write_bags(directory, bags):
    """Writes an .h5 file with `features` and `coords` for each Bag."""
    directory.mkdir(parents=True, exist_ok=True)
    for bag in bags:
        with h5py.File(directory / f"{bag.slide_id}.h5", "w") as file:
            file["features"] = bag.rows
            file["coords"] = 256 * np.arange(2 * len(bag.rows)).reshape(-1, 2)


def write_cohort(bags_directory, labels_path):
    """Writes 48 bags of 12 sites, and a table with slide_id, case_id, site and label."""
    bags = get_lung_bags()[0]
    write_bags(bags_directory, bags)
    write_table(labels_path, Bag._fields[:4], [bag[:4] for bag in bags])


def write_reference(bags_directory, labels_path):
    """Writes 24 bags of 6 other sites, and a table with slide_id, case_id, site and cohort."""
    bags = get_lung_bags()[1]
    write_bags(bags_directory, bags)
    write_table(labels_path, (*Bag._fields[:3], "cohort"), [bag[:4] for bag in bags])


@cache
def get_tissue_tiles():
    from bench.slides import read_tissue_tiles

    return [tile.convert("RGB") for tile in read_tissue_tiles(DATA_DIRECTORY)]


def get_tile(index, size):
    """Returns a tissue tile that differs from those of all other indices below 1,000."""
    tiles = get_tissue_tiles()
    tile = tiles[index % len(tiles)].resize((size, size))
    return Image.fromarray(np.roll(np.asarray(tile), index // len(tiles), axis=0))


def write_tiles(directory, tile_count, size=64, first_index=0):
    """Writes 0.png, 1.png and so on."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(tile_count):
        get_tile(first_index + index, size).save(directory / f"{index}.png")


def write_slide(path, tiles_per_side=2, first_index=0):
    """Writes a slide at 0.5 micrometres per pixel that is all tissue, in tiles of 256 px."""
    from bench import slides

    path.parent.mkdir(parents=True, exist_ok=True)
    tiles = [get_tile(first_index + index, 256) for index in range(tiles_per_side**2)]
    slides.write_slide(path, 256 * tiles_per_side, tiles)


def write_example_slide(path):
    """Copies CMU-1-Small-Region.svs."""
    if DATA_DIRECTORY:
        shutil.copy(DATA_DIRECTORY / "slides/CMU-1-Small-Region.svs", path)
    else:
        write_slide(path)


def write_slide_cohort(slides_directory, labels_path):
    """Writes slides of one tile, slide-0.svs and so on, and a table with slide_id and label."""
    rows = [(f"slide-{index}", LABELS[index % 2]) for index in range(SLIDE_COUNT)]
    for index, (slide_id, _) in enumerate(rows):
        write_slide(slides_directory / f"{slide_id}.svs", tiles_per_side=1, first_index=index)
    write_table(labels_path, ("slide_id", "label"), rows)


def write_paintings(directory, painting_count=4):
    if not DATA_DIRECTORY:
        write_images(directory, painting_count, 96)
        return
    directory.mkdir(parents=True)
    for path in sorted((DATA_DIRECTORY / "styles").glob("*.jp*g"))[:painting_count]:
        ImageOps.fit(Image.open(path), (96, 96)).save(directory / path.name)


def seed_torch(session):
    session.run_python("import torch; torch.manual_seed(0)")


def link_repository_paths(directory, *names):
    """For pages whose commands run in a clone. A block must not write to these paths."""
    for name in names:
        (directory / name).symlink_to(REPOSITORY_ROOT / name)
