"""Runs each experiment on a miniature data set, with programs that train for one epoch.

This shows that the commands work. It does not reproduce their figures, which take hours.
"""

import re

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from program import PROGRAM, TRAINER, run_program

from manual import inputs

WRAPPER_TEMPLATE = """#!/usr/bin/env bash
arguments=()
while (($#)); do
  if [[ $1 == @(--epochs|--max-steps) ]]; then shift; else arguments+=("$1"); fi
  shift
done
if [[ ${{arguments[0]}} == @({commands}) ]]; then arguments+=({flags}); fi
exec '{program}' "${{arguments[@]}}"
"""
REPLACEMENTS = {
    "--ablations": "--ablations --models reference --repeats 1",
    "reference sites plain": "sites",
    "survival $inputs --repeats 2": "survival $inputs --repeats 2 --models plain",
    "--repeats 3": "--repeats 1",
    "--repeats 2": "--repeats 1",
    "--input-size 112": "--input-size 32",
    "--input-size 64": "--input-size 32",
    "DATA/tiles/idc --encoder": "TILES --encoder",
    "sample_size idc-bags": "sample_size idc-bags --designs 24x4 --seeds 1",
}
IDC_PATIENT_COUNT = 170


def write_wrapper(path, program, commands, flags):
    path.write_text(WRAPPER_TEMPLATE.format(program=program, commands=commands, flags=flags))
    path.chmod(0o755)


def write_bag_data(directory):
    torch = pytest.importorskip("torch")
    cohort, reference = inputs.get_lung_bags()
    for name in ("TCGA_BAGS", "DATA/bags/lung", "DATA/tables/survival"):
        (directory / name).mkdir(parents=True)
    for bag in cohort + reference:
        torch.save(torch.from_numpy(bag.rows), directory / f"TCGA_BAGS/{bag.slide_id}.pt")
    (directory / "DATA/bags/lung/pt_files").symlink_to(directory / "TCGA_BAGS")
    rows = [bag[:4] for bag in cohort]
    inputs.write_table(directory / "DATA/bags/lung/labels.csv", inputs.Bag._fields[:4], rows)
    columns = (*inputs.Bag._fields[:3], "survival_months", "censorship")
    rows = [(*bag[:3], 1 + 7 * index % 31, int(index % 4 == 0)) for index, bag in enumerate(cohort)]
    inputs.write_table(directory / "DATA/tables/survival/nsclc.csv", columns, rows)
    lines = {f"{bag.site};Hospital {bag.site};Lung" for bag in cohort}
    lines |= {f"{bag.site};Hospital {bag.site};Other" for bag in reference}
    (directory / "SITES").write_text("\n".join(["TSS Code;Source Site;Study Name", *lines]))


def write_tile_set(directory, table_path, columns, rows, first_index, size=48):
    """The first value of each row is the path of its tile in `directory`."""
    for index, (name, *_) in enumerate(rows):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        inputs.get_tile(first_index + index, size).save(directory / name)
    table_path.parent.mkdir(parents=True, exist_ok=True)
    inputs.write_table(table_path, columns, rows)


def write_tile_data(directory):
    images, tables = directory / "IMAGES", directory / "DATA/tables/mitosis"
    columns, labels = ("file", "label", "patient", "site"), ("normal", "atypical")
    rows = [(f"{i}.png", labels[i % 2], f"p{i // 2}", f"scanner{i // 18}") for i in range(36)]
    write_tile_set(images, tables / "amibr.csv", columns, rows, 0, 128)
    rows = [(f"external/{i}.png", labels[i % 2], "", "tcga_brca") for i in range(4)]
    write_tile_set(images, tables / "atnorm-br.csv", columns, rows, 36, 128)

    idc, panda = directory / "DATA/tiles/idc", directory / "DATA/tiles/panda"
    rows = [(f"{i}/{i}.png", i, i % 2) for i in range(IDC_PATIENT_COUNT)]
    write_tile_set(idc, idc / "labels.csv", ("path", "patient_id", "label"), rows, 0, 32)
    rows = [(f"{i}/{i}.png", f"s{i}", 1 + i % 2, f"site{i // 8}") for i in range(16)]
    columns = ("path", "slide_id", "tile_class", "data_provider")
    write_tile_set(panda, panda / "labels.csv", columns, rows, 0)
    inputs.write_tiles(directory / "DATA/tiles/colorectal", 2)


def write_paired_data(directory, encoder_directory):
    for index in range(6):
        inputs.write_tiles(directory / f"TILES/{index}", 6, first_index=6 * index)
    flags = ("--encoder", encoder_directory, "--views", "4xcomposed")
    run_program("extract", directory / "TILES", *flags, "--out", directory / "BAGS")
    flags = ("--max-steps", 2, "--out", directory / "paired.safetensors")
    run_program("train-denoiser", directory / "BAGS", *flags)


def prepare(session):
    require_hub_model = session.get_fixture("require_hub_model")
    require_hub_model(inputs.RESNET18_REPOSITORY)
    require_hub_model("timm/vit_small_patch14_reg4_dinov2.lvd142m")
    require_hub_model("timm/mobilenetv2_100.ra_in1k")
    require_hub_model("timm/resnet50.a1_in1k")
    directory = session.directory
    weights_path = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    (directory / "WEIGHTS").mkdir()
    (directory / "WEIGHTS/model.safetensors").symlink_to(weights_path)
    (programs := directory / "build/bin").mkdir(parents=True)
    write_wrapper(programs / PROGRAM.name, PROGRAM, "train-denoiser", "--max-steps 2")
    write_wrapper(programs / TRAINER.name, TRAINER, "study|tiles", "--epochs 1")
    inputs.link_repository_paths(directory, "bench")
    write_bag_data(directory)
    write_tile_data(directory)
    write_paired_data(directory, session.get_fixture("encoder_directory"))
    session.run_shell(f"PATH={programs}:$PATH")


def check(session):
    for marker in ("bag_study lung", "bag_study survival", "bench.mitosis", "bench.tile_study"):
        assert re.search(r"\| [-+]\d+\.\d \(", session.get_output(marker)), marker
    assert re.search(r"\d+% \(", session.get_output("bench.paired_fidelity"))
    assert re.search(r"\| 24 \| 4 \|", session.get_output("bench.sample_size"))
    for name, method_count in (("idc-tiles", 6), ("panda", 4)):
        summary = inputs.read_table(session.directory / name / "summary.csv")
        assert len({row["method"] for row in summary}) == method_count
        assert np.isfinite([float(row["auc"]) for row in summary]).all()
