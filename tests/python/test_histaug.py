"""`slideaug import-histaug`, and the model that it writes."""

import json
import shutil

import numpy as np
import pytest
import slideaug
import torch
from cohorts import FEATURE_COUNT, create_cohort, get_cohort_flags
from program import Server, augment_rows, run_expecting_failure, run_program, run_unchecked
from safetensors.torch import safe_open, save_file
from scipy import stats

from bench.histaug_network import (
    PUBLISHED_SHAPES,
    TRANSFORM_NAMES,
    VALUE_COUNTS,
    HistAugNetwork,
    HistAugShape,
    import_authors_class,
)

SMALL_SHAPE = HistAugShape(FEATURE_COUNT, chunk_size=2, depth=2, num_heads=2)
# The published token width and head count.
WIDE_SHAPE = HistAugShape(384, chunk_size=3, depth=2)
OPTIONS = {"seed": 1, "key": "bag"}


def perturb_weights(module):
    """Makes the gains and shifts of the layer normalisations differ from their initial 1 and 0."""
    for parameter in module.eval().requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
    return module


def create_network(shape=SMALL_SHAPE, names=TRANSFORM_NAMES):
    torch.manual_seed(0)
    return perturb_weights(HistAugNetwork(shape, names))


def import_model(checkpoint, output_directory, *flags, name="histaug"):
    path = output_directory / f"models/{name}.safetensors"
    run_program("import-histaug", checkpoint, "--out", path, *flags)
    return path


def read_metadata(model_path):
    return safe_open(model_path, "pt").metadata()


def draw_fixed_transforms(names):
    """Returns the values and positions of one draw, and the flags that fix it."""
    rng = np.random.default_rng(0)
    values = [
        VALUE_COUNTS[name] - 1 if name in VALUE_COUNTS else rng.uniform(-0.5, 0.5) for name in names
    ]
    positions = rng.permutation(len(names))
    settings = ",".join(f"{name}={value}" for name, value in zip(names, values, strict=True))
    flags = ("--transforms", settings, "--order", ",".join(np.array(names)[positions.argsort()]))
    return torch.tensor([values]).float(), torch.from_numpy(positions)[None], flags


def measure_relative_error(actual, expected, rows):
    return float((actual - expected).norm() / (expected - rows).norm())


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return create_network().save_pretrained(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def model_path(checkpoint_directory, tmp_path_factory):
    return import_model(checkpoint_directory, tmp_path_factory.mktemp("import"))


@pytest.fixture
def rows():
    return torch.randn(131, FEATURE_COUNT, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        (WIDE_SHAPE, TRANSFORM_NAMES),
        (HistAugShape(150, chunk_size=5, depth=1, num_heads=3, mlp_ratio=1.5), ("crop", "hue")),
        (HistAugShape(72, chunk_size=1, depth=3, num_heads=12), ("gamma",)),
    ],
)
def test_fixed_transforms_equal_the_reference(shape, names, device, tmp_path, capfd):
    network = create_network(shape, names)
    values, positions, flags = draw_fixed_transforms(names)
    models_directory = import_model(network.save_pretrained(tmp_path), tmp_path, *flags).parent
    rows = torch.randn(101, shape.input_dim)
    expected = network(rows, values, positions)
    for precision, tolerance in (("fp32", 1e-5), ("auto", 0.05)):
        engine = slideaug.Engine(models_directory, device, precision=precision)
        for view_per_row in (False, True):
            actual = engine.augment_bag(rows.to(device), view_per_row=view_per_row).cpu()
            assert measure_relative_error(actual, expected, rows) < tolerance
    assert "fused pass" not in capfd.readouterr().err  # The warning of a fallback.


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        (PUBLISHED_SHAPES["CONCH"], {}),
        (SMALL_SHAPE, {"positional_encoding_type": "sinusoidal"}),
        (SMALL_SHAPE, {"use_transform_pos_embeddings": False}),
    ],
)
def test_fixed_transforms_equal_the_authors_class(shape, arguments, peer_directory, tmp_path):
    torch.manual_seed(0)
    model_class = import_authors_class(peer_directory("HistAug"))
    model = perturb_weights(model_class(**shape.create_config(), **arguments))
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    values, positions, flags = draw_fixed_transforms(TRANSFORM_NAMES)
    if not model.use_transform_pos_embeddings:
        flags = flags[:2]
    models_directory = import_model(tmp_path / "weights.pth", tmp_path, *flags).parent
    rows = torch.randn(20, shape.input_dim)
    parameters = {
        name: (value.long() if name in VALUE_COUNTS else value, position)
        for name, value, position in zip(
            TRANSFORM_NAMES, values.repeat(20, 1).T, positions.repeat(20, 1).T, strict=True
        )
    }
    expected = model(rows, parameters)
    actual = slideaug.Engine(models_directory, "cpu", precision="fp32").augment_bag(rows)
    assert measure_relative_error(actual, expected, rows) < 1e-5
    if not arguments:
        network = HistAugNetwork(shape)
        offsets = network.chunk_pos_embeddings_buffer.clone()
        assert not network.load_state_dict(model.state_dict(), strict=False).missing_keys
        torch.testing.assert_close(offsets, model.chunk_pos_embeddings_buffer)
        assert measure_relative_error(network(rows, values, positions), expected, rows) < 1e-5


def test_published_shapes_equal_the_authors_configurations(peer_directory):
    import yaml

    paths = (peer_directory("HistAug") / "src/histaug/config").glob("*.yaml")
    configs = sorted(
        (yaml.safe_load(path.read_text()) for path in paths),
        key=lambda config: config["Model"]["input_dim"],
    )
    for shape, config in zip(PUBLISHED_SHAPES.values(), configs, strict=True):
        expected = shape.create_config()
        assert (
            expected.pop("transforms")["parameters"] == config["Data"]["Transforms"]["parameters"]
        )
        assert expected.items() <= config["Model"].items()


def sample_outputs(models_directory, row, draw_count, view_per_row, device="cpu"):
    engine = slideaug.Engine(models_directory, device, precision="fp32")
    if view_per_row:
        return engine.augment_bag(row.repeat(draw_count, 1), view_per_row=True, **OPTIONS)
    return torch.cat([engine.augment_bag(row, epoch=i, **OPTIONS) for i in range(draw_count)])


@pytest.mark.parametrize("view_per_row", [False, True])
def test_draws_have_the_documented_probabilities(view_per_row, rows, device, tmp_path):
    """Identifies each draw of three discrete transformations by its output."""
    network = create_network(names=("crop", "h_flip", "rotation"))
    flags = ("--transforms", "h_flip@p=0.4")
    models_directory = import_model(network.save_pretrained(tmp_path), tmp_path, *flags).parent
    orders = torch.tensor([[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]])
    draws = torch.cartesian_prod(*map(torch.arange, (6, 2, 4, 6)))
    candidates = network(rows[:1].repeat(len(draws), 1), draws[:, :3], orders[draws[:, 3]])
    outputs = sample_outputs(models_directory, rows[:1], 4000, view_per_row, device)
    distances, indices = torch.cdist(outputs.double(), candidates.double()).min(1)
    assert distances.max() < 1e-4

    crop = [0.4, *[0.15] * 4, 0] if view_per_row else [0.25, *[0.1875] * 4, 0]
    rotation = [0.4375, *[0.1875] * 3] if view_per_row else [0.25] * 4
    expected = np.einsum("a,b,c,d", crop, [0.6, 0.4], rotation, [1 / 6] * 6).ravel() * len(outputs)
    counts = np.bincount(indices, minlength=len(draws))
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_continuous_value_is_uniform_in_its_range(rows, tmp_path):
    network = create_network(names=("hue",))
    flags = ("--transforms", "hue=-0.1..0.3")
    models_directory = import_model(network.save_pretrained(tmp_path), tmp_path, *flags).parent
    grid = torch.linspace(-0.5, 0.5, 1001)[:, None]
    candidates = network(rows[:1].repeat(len(grid), 1), grid, torch.zeros_like(grid).long())
    outputs = sample_outputs(models_directory, rows[:1], 2000, view_per_row=True)
    values = grid[torch.cdist(outputs.double(), candidates.double()).argmin(1), 0]
    assert stats.kstest(values, stats.uniform(-0.1, 0.4).cdf).pvalue > 0.001


@pytest.mark.parametrize("mode", ["wsi_wise", "instance_wise"])
def test_outputs_have_the_distribution_of_the_authors_sampler(
    mode, model_path, rows, peer_directory
):
    import random

    random.seed(0)
    network, draw_count = create_network(), 3000
    model = import_authors_class(peer_directory("HistAug"))(**network.config).requires_grad_(False)
    model.load_state_dict(network.state_dict(), strict=False)
    draws = [model.sample_aug_params(1, "cpu", mode) for _ in range(draw_count)]
    parameters = {
        name: tuple(torch.cat([draw[name][part] for draw in draws]) for part in (0, 1))
        for name in TRANSFORM_NAMES
    }
    expected = model(rows[:1].repeat(draw_count, 1), parameters)
    actual = sample_outputs(model_path.parent, rows[:1], draw_count, mode == "instance_wise")
    assert stats.ks_2samp(actual, expected).pvalue.min() > 0.001 / FEATURE_COUNT


@pytest.mark.parametrize("view_per_row", [False, True])
def test_result_depends_only_on_the_randomness_and_the_row(view_per_row, model_path, rows):
    options = OPTIONS | {"view_per_row": view_per_row}
    engine = slideaug.Engine(model_path.parent, "cpu")
    expected = engine.augment_bag(rows, **options)
    assert torch.equal(engine.augment_bag(rows[:17], **options), expected[:17])
    for change in ({"seed": 2}, {"key": "other"}, {"epoch": 1}):
        assert (engine.augment_bag(rows, **options | change) != expected).any(1).all()
    repeated = engine.augment_bag(rows[:1].repeat(60, 1), **options)
    assert len(repeated.unique(dim=0)) == (60 if view_per_row else 1)

    flags = ("--device", "cpu", "--threads", 2)
    with Server(model_path.parent, *flags) as server:
        assert torch.equal(slideaug.Client(server.address).augment_bag(rows, **options), expected)
    flags += (
        "--model",
        model_path,
        "--seed",
        1,
        "--key",
        "bag",
        *["--view-per-row"] * view_per_row,
    )
    np.testing.assert_array_equal(augment_rows(rows.numpy(), *flags), expected)


def test_request_options_are_used_or_refused(checkpoint_directory, rows, device, tmp_path):
    models_directory = import_model(checkpoint_directory, tmp_path, "--encoder", "uni_v1").parent
    engine = slideaug.Engine(models_directory, device, precision="fp32")
    full = engine.augment_bag(rows, encoder="MahmoodLab/UNI", **OPTIONS)
    assert torch.equal(engine.augment_bag(rows, strength=1, **OPTIONS), full)
    assert torch.equal(engine.augment_bag(rows, strength=0), rows)
    quarter = engine.augment_bag(rows, strength=0.25, **OPTIONS)
    torch.testing.assert_close(quarter, rows.lerp(full, 0.25))
    half = engine.augment_bag(rows.half(), **OPTIONS)
    torch.testing.assert_close(half, full.half(), atol=0.01, rtol=0)

    faulty_rows = rows.clone()
    faulty_rows[7, 3] = float("nan")
    for bag, options, message in [
        (rows, {"views": "hed"}, "import-histaug --transforms"),
        (rows, {"encoder": "phikon_v2"}, "trained on encoder 'uni_v1'"),
        (rows[:, :12], {}, "expects 24 features per row; got 12"),
        (rows / 100, {}, "normalised differently"),
        (faulty_rows, {}, "row 7 holds NaN"),
        (rows * 1e30, {"skip_distribution_check": True}, "overflowed"),
    ]:
        with pytest.raises(slideaug.Error, match=message):
            engine.augment_bag(bag, **options)


def test_auto_precision_avoids_int8_for_a_network_that_barely_moves_rows(tmp_path):
    """Rounding to int8 would exceed 5% of this network's displacement of its own outputs."""
    torch.manual_seed(0)
    network = HistAugNetwork(WIDE_SHAPE)
    network.chunk_pos_embeddings_buffer.zero_()
    network.head[0].weight.copy_(torch.eye(WIDE_SHAPE.input_dim))
    for block in network.blocks:
        for layer in (block.attn["proj"], block.mlp["fc2"]):
            layer.weight *= 0.05
    values, positions, flags = draw_fixed_transforms(TRANSFORM_NAMES)
    models_directory = import_model(network.save_pretrained(tmp_path), tmp_path, *flags).parent
    rows = network(torch.randn(50, WIDE_SHAPE.input_dim), values, positions)
    engine = slideaug.Engine(models_directory, "cpu")
    assert {info.name: info.precision for info in engine.list_models()}["histaug"] == "int16"
    expected = network(rows, values, positions)
    assert measure_relative_error(engine.augment_bag(rows), expected, rows) < 0.05


def test_inspect_shows_the_licence(model_path):
    fields = dict(line.split(": ", 1) for line in run_program("inspect", model_path).splitlines())
    assert fields["architecture"] == "histaug"
    assert "CC BY 4.0" in fields["license"]


def test_study_runs_unless_the_model_may_have_seen_test_patients(
    checkpoint_directory, model_path, tmp_path
):
    def run_study(model_path):
        flags = ("--folds", 2, "--fractions", 1, "--repeats", 1, "--epochs", 2, "--threads", 1)
        flags += ("--augment", "default:no-views", "--model", model_path)
        shutil.rmtree(tmp_path / "study", ignore_errors=True)
        result = run_unchecked(
            "study", *get_cohort_flags(tmp_path), *flags, "--out", tmp_path / "study"
        )
        assert (tmp_path / "study/summary.csv").exists() == (result.returncode == 0)
        return result

    def import_with_training_slide(slide_id):
        (tmp_path / "train.csv").write_text(f"slide_id,dataset\n{slide_id},lusc\n")
        flags = ("--training-slides", tmp_path / "train.csv", "--overwrite")
        return import_model(checkpoint_directory, tmp_path, *flags)

    labels = create_cohort(tmp_path, patient_count=24)
    assert run_study(model_path).returncode == 0
    torch.save(create_network().state_dict(), tmp_path / "own.pt")
    own_model_path = import_model(tmp_path / "own.pt", tmp_path, name="own")
    assert "import-histaug --training-slides" in run_study(own_model_path).stderr

    labels["case_id"] = "TCGA-AA-" + labels["case_id"]
    labels.to_csv(tmp_path / "labels.csv", index=False)
    assert "was trained on TCGA patients" in run_study(model_path).stderr
    for slide_id in ("TCGA-AA-P003-01Z-00-DX2", "003.0"):
        assert "on 1 test patients" in run_study(import_with_training_slide(slide_id)).stderr
    assert run_study(import_with_training_slide("TCGA-BB-P003-01Z-00-DX1")).returncode == 0


def create_training_config(network):
    """Returns the sections of the authors' YAML file, with two unpublished settings."""
    model = {"name": "histaug_model"} | network.config
    parameters = model.pop("transforms")["parameters"] | {"hue": [-0.25, 0], "crop": 1}
    return {
        "Model": model,
        "Data": {"Transforms": {"parameters": parameters}},
        "Foundation_model": {"name": "H-OPTIMUS-1", "ckpt_path": None},
    }


def save_lightning_checkpoint(network, config, path):
    import lightning

    class Wrapper(lightning.LightningModule):
        def __init__(self, model, transforms, **kwargs):
            super().__init__()
            self.save_hyperparameters()
            self.model, self.feature_extractor = network, torch.nn.BatchNorm1d(3)

    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    sections = config["Model"], config["Data"]["Transforms"]
    trainer.strategy.connect(Wrapper(*sections, foundation_model=config["Foundation_model"]))
    trainer.save_checkpoint(path)


@pytest.mark.parametrize("layout", ["lightning", "omegaconf", "config_used", "flag"])
def test_training_configuration_is_read(layout, model_path, tmp_path):
    network, path, flags = create_network(), tmp_path / "last.ckpt", ()
    config = create_training_config(network)
    if layout == "omegaconf":
        config = pytest.importorskip("omegaconf").OmegaConf.create(config)
    if layout in ("lightning", "omegaconf"):
        save_lightning_checkpoint(network, config, path)
    else:
        torch.save(network.state_dict(), path)
        config_path = tmp_path / ("mine.json" if layout == "flag" else "config_used.json")
        config_path.write_text(json.dumps(config))
        flags = ("--config", config_path) if layout == "flag" else ()
    imported_path = import_model(path, tmp_path, *flags)
    metadata = read_metadata(imported_path)
    assert metadata["encoder"] == "hoptimus1"
    assert {"hue=-0.25..0", "crop@p=1", "hed=-0.5..0.5"} < set(metadata["transforms"].split(","))
    actual, expected = safe_open(imported_path, "pt"), safe_open(model_path, "pt")
    assert actual.keys() == expected.keys()
    for name in expected.keys():  # noqa: SIM118
        assert torch.equal(actual.get_tensor(name), expected.get_tensor(name))


def test_state_dict_without_configuration_reports_its_defaults(model_path, tmp_path):
    torch.save(create_network().half().state_dict(), tmp_path / "weights.pt")
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    output_path = tmp_path / "model.safetensors"
    result = run_unchecked("import-histaug", tmp_path / "weights.pt", "--out", output_path)
    assert "with the published configuration" in result.stdout
    assert "CC BY 4.0" in result.stdout
    assert "pass --encoder" in result.stderr
    assert read_metadata(output_path)["transforms"] == read_metadata(model_path)["transforms"]


def test_repository_id_and_weights_file_give_the_same_model(tmp_path, monkeypatch):
    cache_directory = tmp_path / "models--sofieneb--histaug-conch"
    snapshot_directory = cache_directory / "snapshots" / ("c" * 40)
    create_network(HistAugShape(512, chunk_size=16, depth=1)).save_pretrained(snapshot_directory)
    (cache_directory / "refs").mkdir()
    (cache_directory / "refs/main").write_text(snapshot_directory.name)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    path = import_model("sofieneb/histaug-conch", tmp_path)
    assert read_metadata(path)["encoder"] == "conch_v1"
    other_path = import_model(snapshot_directory / "model.safetensors", tmp_path, name="other")
    assert other_path.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("tensor_changes", "config_changes", "flags", "message"),
    [
        ({"chunk_pos_embeddings_buffer": None}, {}, (), "not a HistAug checkpoint"),
        ({"blocks.1.mlp.fc2.bias": None}, {}, (), "'blocks.1.mlp.fc2.bias' is missing"),
        ({"blocks.0.ls1.gamma": torch.ones(12)}, {}, (), "not part of the published"),
        ({"norm.bias": torch.ones(13)}, {}, (), "must have shape (12); got (13)"),
        ({"norm.bias": torch.full([12], torch.nan)}, {}, (), "contains NaN"),
        ({}, {"num_heads": 4}, (), "the weights have num_heads 2; got 4 in config.json"),
        ({}, {"final_activation": "Tanh"}, (), "must be Identity"),
        ({}, {"transforms": {"parameters": {"hue": [0, 0.1]}}}, (), "got 'hue' in config.json"),
        ({}, {}, ("--transforms", "hue=0.6"), "in [-0.5, 0.5]; got 'hue=0.6'"),
        ({}, {}, ("--transforms", "crop=0.5"), "crop@p=PROBABILITY"),
        ({}, {}, ("--transforms", "blur=1"), "gaussian_blur"),
        ({}, {}, ("--transforms", "hue=0,hue=0.1"), "hue is listed twice"),
        ({}, {}, ("--order", "hue,hed"), "order must name each of"),
    ],
)
def test_invalid_checkpoint_or_flag_is_refused(
    tensor_changes, config_changes, flags, message, tmp_path
):
    network = create_network()
    tensors = network.state_dict() | tensor_changes
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(network.config | config_changes))
    output_path = tmp_path / "out.safetensors"
    assert message in run_expecting_failure(
        "import-histaug", tmp_path, "--out", output_path, *flags
    )
    assert not output_path.exists()


def test_other_files_are_refused(checkpoint_directory, tmp_path):
    def read_error(checkpoint, output_path=tmp_path / "out.safetensors"):
        return run_expecting_failure("import-histaug", checkpoint, "--out", output_path)

    (tmp_path / "page.ckpt").write_text("<!DOCTYPE html>")
    assert "not a PyTorch file" in read_error(tmp_path / "page.ckpt")
    assert "contains neither model.safetensors" in read_error(tmp_path)
    assert "missing.ckpt" in read_error(tmp_path / "missing.ckpt")

    cyclic_config = {}
    cyclic_config["model"] = cyclic_config
    checkpoint = {"state_dict": create_network().state_dict(), "hyper_parameters": cyclic_config}
    torch.save(checkpoint, tmp_path / "cyclic.ckpt")
    assert "at most 64 levels" in read_error(tmp_path / "cyclic.ckpt")

    directory = shutil.copytree(checkpoint_directory, tmp_path / "copy")
    assert "input" in read_error(directory, directory / "model.safetensors")
