"""Encoders that are .pt2 programs: device selection and operator coverage, against PyTorch."""

import json
import zipfile
from functools import partial

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from program import run_expecting_failure, run_program

INPUT_SIZE = 32
TILE_COUNT = 3
ENCODER_FLAGS = ("--input-size", INPUT_SIZE, "--mean", "0.5,0.5,0.5", "--std", "0.25,0.25,0.25")
OTHER_DEVICE = {"cpu": "cuda", "cuda": "cpu"}


class DeviceDependentEncoder(torch.nn.Module):
    """Records a device in a parameter, buffers, a constant and operator arguments."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8, 3, 4, 4))
        self.register_buffer("scale", torch.linspace(1, 2, 8))
        self.register_buffer("shift", torch.linspace(-1, 1, 8), persistent=False)
        self.constant = torch.linspace(0, 3, 8)

    def forward(self, images):
        features = torch.conv2d(images, self.weight, stride=4).relu().mean((2, 3))
        offsets = torch.arange(8, device=images.device).to(images.device, torch.float32)
        return features * self.scale + self.shift + self.constant + offsets


class SharedStorageEncoder(torch.nn.Module):
    """Has tied, sliced, transposed, channels-last, empty and non-float32 tensors."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 4, 4).to(memory_format=torch.channels_last)
        self.first_layer, self.second_layer = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.second_layer.weight = self.first_layer.weight
        self.register_buffer("table", torch.randn(10, 8))
        self.register_buffer("table_slice", self.table[2:].t())
        self.register_buffer("empty", torch.zeros(0))
        self.register_buffer("scale", torch.randn(8).bfloat16())
        self.register_buffer("mask", torch.arange(8) % 3 > 0)

    def forward(self, images):
        features = self.second_layer(self.first_layer(self.conv(images).amax((2, 3))))
        features = features @ self.table_slice + self.table[0] + self.empty.sum()
        return features * self.scale.float() * self.mask


class MixedOperatorEncoder(torch.nn.Module):
    """Uses tuple and list results, optional tensors, infinity and arithmetic on the batch size."""

    def forward(self, images):
        batch_size = images.shape[0]
        pixels = torch.nn.functional.interpolate(images, scale_factor=0.125, mode="bilinear")
        rows = pixels.reshape(batch_size * 3, 16)
        rows = rows.reshape(rows.shape[0] // 3, -1)
        left, right = rows.split(24, dim=1)
        maxima, indices = left.max(dim=1, keepdim=True)
        weights = right.masked_fill(right < 0.1, -torch.inf).clamp(min=-3).softmax(1)
        selected = left[:, torch.tensor([5, 0, 7])].clone()
        selected[:, 1] += 2
        rounded = torch.div(indices, 2, rounding_mode="floor")
        gram = torch.einsum("ni,nj->nij", selected, selected).flatten(1)
        features = torch.cat([maxima, rounded.float(), weights, gram, 1 - selected**2], dim=1)
        return features, indices


class RegionEncoder(torch.nn.Module):
    """Exports as subgraphs with one result and with several results."""

    def __init__(self, autocast_enabled=False):
        super().__init__()
        self.linear = torch.nn.Linear(3, 8)
        self.autocast_enabled = autocast_enabled

    def forward(self, images):
        with torch.no_grad():
            mean, stddev = images.mean((2, 3)), images.std((2, 3))
        with torch.autocast("cpu", enabled=self.autocast_enabled):
            features = self.linear(mean / stddev)
        return features.float()


class ConditionalEncoder(torch.nn.Module):
    """Takes the true branch of one torch.cond and the false branch of another."""

    def forward(self, images):
        features = images.amax(3).flatten(1)
        branches = (lambda values: values.sin(), lambda values: values * 3)
        is_positive = features.square().sum() >= 0
        features = torch.cond(is_positive, *branches, (features,))
        return torch.cond(~is_positive, *branches, (features,))


def create_timm_model(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=0, **options)


MODEL_FACTORIES = {
    "shared_storage": SharedStorageEncoder,
    "mixed_operators": MixedOperatorEncoder,
    "regions": RegionEncoder,
    "conditional": ConditionalEncoder,
    "vit": partial(
        create_timm_model,
        "vit_tiny_patch16_224",
        img_size=INPUT_SIZE,
        embed_dim=24,
        depth=1,
        reg_tokens=1,
    ),
    "convnext": partial(
        create_timm_model, "convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)
    ),
    "swin": partial(
        create_timm_model,
        "swin_tiny_patch4_window7_224",
        img_size=INPUT_SIZE,
        window_size=4,
        embed_dim=8,
        depths=(2, 1),
        num_heads=(1, 2),
    ),
    "efficientnet": partial(create_timm_model, "test_efficientnet"),
}


def create_model(factory):
    torch.manual_seed(0)
    return factory().eval()


def export_model(model, device="cpu"):
    example_images = torch.zeros(2, 3, INPUT_SIZE, INPUT_SIZE, device=device)
    dynamic_shapes = ({0: torch.export.Dim("batch", max=1024)},)
    return torch.export.export(model, (example_images,), dynamic_shapes=dynamic_shapes)


def copy_archive(source_path, output_path, transform_json_object):
    """Applies `transform_json_object` to every object in the JSON entries of the archive."""
    with zipfile.ZipFile(source_path) as source, zipfile.ZipFile(output_path, "w") as output:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith(".json"):
                data = json.dumps(json.loads(data, object_hook=transform_json_object))
            output.writestr(name, data)


@pytest.fixture(scope="module")
def input_directory(build_once):
    """Contains tiles/ and a DeviceDependentEncoder that records cpu and cuda:3 as its device."""

    def create_inputs(directory):
        (directory / "tiles").mkdir()
        shape = (TILE_COUNT, INPUT_SIZE, INPUT_SIZE, 3)
        for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, shape, np.uint8)):
            Image.fromarray(pixels).save(directory / "tiles" / f"{index}.png")
        program = export_model(create_model(DeviceDependentEncoder))
        torch.export.save(program, directory / "cpu.pt2")
        cpu_record, cuda_record = {"type": "cpu", "index": None}, {"type": "cuda", "index": 3}
        copy_archive(
            directory / "cpu.pt2",
            directory / "cuda.pt2",
            lambda node: cuda_record if node == cpu_record else node,
        )
        assert (
            json.dumps({"as_device": cuda_record}).encode() in (directory / "cuda.pt2").read_bytes()
        )

    return build_once("programs", create_inputs)


def make_extract_arguments(input_directory, program_path, device, output_directory):
    flags = ("--encoder", program_path, "--device", device, "--out", output_directory)
    return ("extract", input_directory / "tiles", *flags, *ENCODER_FLAGS)


def assert_program_matches_model(input_directory, program_path, device, output_directory, model):
    run_program(*make_extract_arguments(input_directory, program_path, device, output_directory))
    with h5py.File(output_directory / "tiles.h5") as file:
        actual = file["features"][()]
    tile_paths = sorted((input_directory / "tiles").iterdir())
    pixels = torch.from_numpy(np.stack([Image.open(path) for path in tile_paths]))
    with torch.no_grad():
        outputs = model((pixels.permute(0, 3, 1, 2).contiguous() / 255 - 0.5) / 0.25)
    expected = (outputs[0] if isinstance(outputs, tuple) else outputs).numpy()
    # The tolerance is relative to the variation between tiles, which is small in a random network.
    tolerance = 1e-3 * np.abs(expected - expected.mean(0)).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("archive_name", ["cpu.pt2", "cuda.pt2"], ids=["from_cpu", "from_gpu"])
def test_exported_program_runs_on_requested_device(input_directory, tmp_path, device, archive_name):
    model = create_model(DeviceDependentEncoder)
    program_path = input_directory / archive_name
    assert_program_matches_model(input_directory, program_path, device, tmp_path, model)


def test_program_exported_on_cuda_runs_on_requested_device(input_directory, tmp_path, device):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU to export on")
    cuda_model = create_model(DeviceDependentEncoder).cuda()
    cuda_model.constant = cuda_model.constant.cuda()
    program_path = tmp_path / "program.pt2"
    torch.export.save(export_model(cuda_model, "cuda"), program_path)
    model = create_model(DeviceDependentEncoder)
    assert_program_matches_model(input_directory, program_path, device, tmp_path, model)


@pytest.mark.filterwarnings("ignore:No complete tensor found")  # From saving SharedStorageEncoder.
@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_exported_model_matches_pytorch(input_directory, tmp_path, device, model_name):
    model = create_model(MODEL_FACTORIES[model_name])
    program_path = tmp_path / "program.pt2"
    torch.export.save(export_model(model), program_path)
    assert_program_matches_model(input_directory, program_path, device, tmp_path, model)


def test_decomposed_program_matches_pytorch(input_directory, tmp_path, device):
    model = create_model(MixedOperatorEncoder)
    program_path = tmp_path / "program.pt2"
    torch.export.save(export_model(model).run_decompositions(), program_path)
    assert_program_matches_model(input_directory, program_path, device, tmp_path, model)


def test_enabled_autocast_region_is_rejected(input_directory, tmp_path):
    program_path = tmp_path / "program.pt2"
    torch.export.save(export_model(RegionEncoder(autocast_enabled=True)), program_path)
    arguments = make_extract_arguments(input_directory, program_path, "cpu", tmp_path)
    message = run_expecting_failure(*arguments)
    assert "wrap_with_autocast, which is not supported" in message
    assert "aoti_compile_and_package" in message


def test_unknown_operator_is_rejected(input_directory, tmp_path):
    def replace_relu(node):
        is_relu = node.get("target") == "torch.ops.aten.relu.default"
        return node | {"target": "torch.ops.custom.relu.default"} if is_relu else node

    program_path = tmp_path / "program.pt2"
    copy_archive(input_directory / "cpu.pt2", program_path, replace_relu)
    arguments = make_extract_arguments(input_directory, program_path, "cpu", tmp_path)
    message = run_expecting_failure(*arguments)
    assert "torch.ops.custom.relu.default, which is not supported" in message


def test_corrupt_weights_are_rejected(input_directory, tmp_path):
    weight_bytes = create_model(DeviceDependentEncoder).weight.detach().numpy().tobytes()
    archive_bytes = (input_directory / "cpu.pt2").read_bytes()
    program_path = tmp_path / "program.pt2"
    program_path.write_bytes(archive_bytes.replace(weight_bytes, bytes(len(weight_bytes))))
    arguments = make_extract_arguments(input_directory, program_path, "cpu", tmp_path)
    assert "checksum" in run_expecting_failure(*arguments)


def test_package_compiled_for_other_device_is_rejected(input_directory, tmp_path, device):
    """The package has only metadata, because the device is validated before any code is loaded."""
    package_device = OTHER_DEVICE[device]
    package_path = tmp_path / "package.pt2"
    with zipfile.ZipFile(package_path, "w") as package:
        package.writestr("package/archive_format", "pt2")
        package.writestr(
            "package/data/aotinductor/model/model.wrapper_metadata.json",
            json.dumps({"AOTI_DEVICE_KEY": package_device}),
        )
    arguments = make_extract_arguments(input_directory, package_path, device, tmp_path)
    message = run_expecting_failure(*arguments)
    assert f"compiled for {package_device} and cannot run on {device}" in message
    assert f"pass --device {package_device}" in message
    assert "torch.export.save" in message
