"""Paired models from a sample of each slide's tiles: `train-denoiser SLIDES`, `study --slides`."""

import shutil

import h5py
import numpy as np
import pytest
from cohorts import read_report_table
from PIL import Image, ImageOps
from program import Server, run_expecting_failure, run_program
from safetensors import safe_open
from safetensors.numpy import load_file
from slideaug import Client, Engine

SLIDE_COUNT, TILES_PER_SLIDE = 16, 24
TRAINING_FLAGS = ("--max-steps", 3, "--threads", 1)
STUDY_FLAGS = ("--folds", 2, "--fractions", 1, "--repeats", 1, "--epochs", 1, "--threads", 1)


def write_tiles(directory, prefix, seed):
    rng = np.random.default_rng(seed)
    for slide_index in range(SLIDE_COUNT):
        slide_directory = directory / f"{prefix}{slide_index}"
        slide_directory.mkdir(parents=True)
        for tile_index in range(TILES_PER_SLIDE):
            image = Image.fromarray(rng.integers(60, 240, (6, 6, 3), dtype=np.uint8))
            image.resize((32, 32)).save(slide_directory / f"{tile_index}.png")


@pytest.fixture(scope="module")
def cohort(build_once, encoder_directory):
    """Holds tiles/, their complete bags/ without views, labels.csv, and other_tiles/."""

    def create_cohort(directory):
        write_tiles(directory / "tiles", "slide", seed=0)
        write_tiles(directory / "other_tiles", "other", seed=1)
        flags = ("--encoder", encoder_directory, "--out", directory / "bags")
        run_program("extract", directory / "tiles", *flags)
        rows = [f"slide{index},{'ab'[index % 2]}\n" for index in range(SLIDE_COUNT)]
        (directory / "labels.csv").write_text("slide_id,label\n" + "".join(rows))

    return build_once("sampling_cohort", create_cohort)


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "models/model.safetensors"


@pytest.fixture
def create_command(cohort, encoder_directory, model_path):
    def create(*flags, tiles=cohort / "tiles"):
        encoder_flags = ("--encoder", encoder_directory)
        return (
            "train-denoiser",
            tiles,
            *encoder_flags,
            "--out",
            model_path,
            *TRAINING_FLAGS,
            *flags,
        )

    return create


def create_study_command(directory, output_directory, *flags):
    inputs = (directory / "bags", "--labels", directory / "labels.csv")
    return ("study", *inputs, "--out", output_directory, *STUDY_FLAGS, *flags)


def read_metadata(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def assert_same_tensors(actual_path, expected_path):
    actual, expected = load_file(actual_path), load_file(expected_path)
    assert actual.keys() == expected.keys()
    # The features depend on the encoder's batches in their last bits, which can flip an axis.
    for name in ("mean", "scale", "whitening.gains"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-5)


def test_model_equals_sampled_extraction_followed_by_training(
    cohort, encoder_directory, create_command, model_path, tmp_path
):
    command = create_command("--sample", 10, "--seed", 5)
    run_program(*command)
    assert list(model_path.parent.iterdir()) == [model_path]
    flags = ("--encoder", encoder_directory, "--views", "4xcomposed", "--sample", 10, "--seed", 5)
    run_program("extract", cohort / "tiles", "--out", tmp_path / "bags", *flags)
    expected_path = tmp_path / "expected.safetensors"
    flags = ("--out", expected_path, "--seed", 5, *TRAINING_FLAGS)
    run_program("train-denoiser", tmp_path / "bags", *flags)
    assert_same_tensors(model_path, expected_path)
    metadata, expected_metadata = read_metadata(model_path), read_metadata(expected_path)
    assert metadata["architecture"] == "paired-gaussian"
    assert metadata["encoder"] == expected_metadata["encoder"] != ""
    assert f"{15 * 10 * 5} training rows" in metadata["provenance"]
    assert not any("slide0" in value for value in metadata.values())

    assert run_program(*command).startswith("already up to date")
    assert "--overwrite" in run_expecting_failure(*create_command("--sample", 11, "--seed", 5))
    assert list(model_path.parent.iterdir()) == [model_path]


def test_changed_pixels_in_files_of_equal_size_are_detected(cohort, create_command, tmp_path):
    def write_tiles(convert):
        for path in (cohort / "tiles").glob("*/*.png"):
            output_path = tmp_path / "tiles" / path.parent.name / f"{path.stem}.bmp"
            output_path.parent.mkdir(parents=True, exist_ok=True)
            convert(Image.open(path).convert("RGB")).save(output_path)

    command = create_command("--sample", 2, tiles=tmp_path / "tiles")
    write_tiles(ImageOps.flip)
    run_program(*command)
    write_tiles(ImageOps.mirror)
    assert "--overwrite" in run_expecting_failure(*command)


def test_unfinished_runs_keep_their_encoded_tiles(cohort, create_command, model_path, tmp_path):
    tiles = shutil.copytree(cohort / "tiles", tmp_path / "tiles")
    (tiles / "corrupt").mkdir()
    (tiles / "corrupt/0.png").write_text("not an image")
    command = create_command("--sample", 10, tiles=tiles)
    assert "corrupt" in run_expecting_failure(*command)
    assert not model_path.exists()

    def read_modification_times():
        return {path: path.stat().st_mtime_ns for path in model_path.parent.glob(".*/*.h5")}

    modification_times = read_modification_times()
    assert len(modification_times) == SLIDE_COUNT
    shutil.rmtree(tiles / "corrupt")
    assert "reached the time limit" in run_program(*command, "--minutes", 1e-9)
    assert read_modification_times() == modification_times
    assert "resumed from step 1" in run_program(*command)
    assert list(model_path.parent.iterdir()) == [model_path]


def test_model_of_other_slides_augments_and_whitens_plain_bags(
    cohort, create_command, model_path, tmp_path
):
    run_program(*create_command(tiles=cohort / "other_tiles"))
    with h5py.File(cohort / "bags/slide0.h5") as file:
        rows, encoder_name = file["features"][:], file["features"].attrs["encoder"]
    with Server(model_path.parent) as server:
        for backend in (Client(server.address), Engine(model_path.parent, device="cpu")):
            augmented_rows = backend.augment_bag(rows, seed=0, encoder=encoder_name)
            assert 0.1 < np.std(augmented_rows - rows) / np.std(rows - rows.mean(0)) < 3
            assert backend.get_whitening().gains.min() < 0.9
    run_program(*create_study_command(cohort, tmp_path / "study", "--model", model_path))
    classifier_path = next((tmp_path / "study/runs/default").glob("*.safetensors"))
    np.testing.assert_array_equal(
        load_file(classifier_path)["whitening.gains"], load_file(model_path)["whitening.gains"]
    )


@pytest.mark.parametrize("has_bags", [False, True])
def test_study_rejects_model_that_sampled_a_test_slide(
    cohort, create_command, model_path, tmp_path, has_bags
):
    run_program(*create_command("--sample", 5, *(("--bags", cohort / "bags") if has_bags else ())))
    # With --bags the slides are recognised by their features, so their names may change.
    prefix = "renamed" if has_bags else "SLIDE"
    (tmp_path / "bags").mkdir()
    for path in (cohort / "bags").iterdir():
        shutil.copy(path, tmp_path / "bags" / path.name.replace("slide", prefix))
    table = (cohort / "labels.csv").read_text().replace("\nslide", f"\n{prefix}")
    (tmp_path / "labels.csv").write_text(table)
    command = create_study_command(tmp_path, tmp_path / "study", "--model", model_path)
    message = run_expecting_failure(*command)
    assert f"trained on {SLIDE_COUNT // 2} test patients" in message
    assert "--slides" in message


def test_study_trains_each_fold_on_its_own_samples(cohort, encoder_directory, tmp_path):
    flags = ("--slides", cohort / "tiles", "--encoder", encoder_directory, "--denoiser-steps", 3)
    command = create_study_command(cohort, tmp_path / "study", *flags)
    assert "reproduces the existing bags" in run_program(*command)
    assert set(read_report_table(tmp_path / "study/summary.csv").method) == {"none", "default"}
    models = [read_metadata(path) for path in (tmp_path / "study/models").iterdir()]
    assert [model["architecture"] for model in models] == ["paired-gaussian"] * 2
    first, second = (set(model["training_bags"].split()) for model in models)
    assert first and second and not first & second
    assert run_program(*command).count("already up to date") == 2


def test_bag_of_another_slide_is_found_after_the_first_check(
    cohort, create_command, model_path, tmp_path
):
    bags = shutil.copytree(cohort / "bags", tmp_path / "bags")
    shutil.copy(bags / "slide4.h5", bags / "slide3.h5")
    message = run_expecting_failure(*create_command("--bags", bags, "--sample", 5))
    assert "1 bags are not reproduced" in message
    assert "slide3.h5" in message
    assert not model_path.exists()


@pytest.mark.parametrize(
    ("input_name", "flags", "expected_message"),
    [
        ("bags", ("--sample", 5), "--sample applies only to slides or tiles"),
        ("bags", ("--precision", "fp32"), "--precision applies only to slides or tiles"),
        ("tiles", (), "--encoder is required"),
        ("tiles", ("--encoder", "resnet18", "--size", 64), "--size applies only to a slide"),
        ("tiles", ("--arch", "site"), "--arch site applies only to bags"),
        ("tiles", ("--labels", "labels.csv"), "--labels applies only to bags"),
        ("tiles", ("--views", "original"), "--views must name a view other than original"),
        ("tiles", ("--bags", "bags", "--mpp", 1), "excludes"),
        ("other_tiles", ("--bags", "bags"), "no slide has a bag"),
    ],
)
def test_unusable_flag_fails_before_any_output(
    cohort, model_path, input_name, flags, expected_message
):
    command = ("train-denoiser", input_name, "--out", model_path, *flags)
    assert expected_message in run_expecting_failure(*command, cwd=cohort)
    assert not model_path.parent.exists()


def test_study_rejects_sampling_flags_without_slides(cohort, tmp_path):
    command = create_study_command(cohort, tmp_path / "study", "--sample", 5)
    assert "--sample applies only with --slides" in run_expecting_failure(*command)
