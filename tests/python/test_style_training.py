"""The `distill-style` and `train-style` commands."""

import numpy as np
import pytest
import torch
from images import write_images
from PIL import Image
from program import run_expecting_failure, run_program
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn.functional import conv2d, interpolate, max_pool2d, mse_loss, pad

from bench.strap import Strap, compute_moments, compute_psnr, create_decoder, create_encoder

# A --minutes value that stops training after its first step.
ONE_STEP_MINUTES = 1e-6


def read_metadata(model_path):
    return safe_open(model_path, "np").metadata()


def read_contact_sheet(path):
    """Returns each of the sheet's three rows as a batch of images."""
    pixels = torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1) / 255
    return [torch.stack(row.split(row.shape[1], 2)) for row in pixels.chunk(3, 1)]


def convert_to_image(pixels):
    return Image.fromarray((pixels * 255).round().byte().permute(1, 2, 0).numpy())


def test_student_learns_resumes_and_matches_its_contact_sheet(tmp_path, device):
    teacher = Strap(create_encoder((8, 0, 12)), create_decoder(12, (8, 0, 3))).randomize_weights()
    teacher.decoder[-1].weight.data *= 0.3
    teacher.decoder[-1].bias.data += 0.5
    teacher_path, student_path = tmp_path / "teacher.safetensors", tmp_path / "student.safetensors"
    run_program("import-adain", *teacher.save_weights(tmp_path), "--out", teacher_path)
    tiles_directory = write_images(tmp_path / "tiles", 12, 120)
    # Every crop of a uniform style image has the same statistics.
    (tmp_path / "styles").mkdir()
    for name in "ab":
        Image.new("RGB", (64, 64), (200, 90, 30)).save(tmp_path / f"styles/{name}.png")

    def create_command(teacher_path, output_path):
        model_flags = ("--teacher", teacher_path, "--out", output_path)
        data_flags = ("--tiles", tiles_directory, "--styles", tmp_path / "styles")
        training_flags = ("--batch", 4, "--crop", 32, "--max-steps", 150, "--device", device)
        return ("distill-style", *model_flags, *data_flags, *training_flags)

    command = create_command(teacher_path, student_path)
    assert "reached the time limit at step 1;" in run_program(
        *command, "--minutes", ONE_STEP_MINUTES
    )
    assert "resumed from step 1" in run_program(*command)
    metadata = read_metadata(student_path)
    final_error = float(metadata["held_out_error"])
    assert final_error < 0.5 * float(metadata["held_out_error_untrained"])

    tiles, _, student_outputs = read_contact_sheet(tmp_path / "student.png")
    convert_to_image(tiles[0]).save(tmp_path / "tile.png")
    file_flags = (tmp_path / "tile.png", "--out", tmp_path / "out.png", "--model", student_path)
    style_flags = ("--style", tmp_path / "styles/a.png", "--content-size", 256)
    run_program("stylize", *file_flags, *style_flags, "--device", device)
    assert compute_psnr(Image.open(tmp_path / "out.png"), convert_to_image(student_outputs[0])) > 40

    fine_tuned_path = tmp_path / "fine_tuned.safetensors"
    command = create_command(teacher_path, fine_tuned_path)
    run_program(*command, "--from", student_path, "--minutes", ONE_STEP_MINUTES)
    initial_error = float(read_metadata(fine_tuned_path)["held_out_error_untrained"])
    assert initial_error == pytest.approx(final_error, rel=0.01)
    message = run_expecting_failure(*create_command(teacher_path, teacher_path), "--overwrite")
    assert "would overwrite the input" in message
    assert "student.safetensors' is a student" in run_expecting_failure(
        *create_command(student_path, teacher_path)
    )


def compute_adain_losses(model_path, tiles, styles, device):
    """Returns Huang and Belongie's content and style losses."""
    metadata, weights = read_metadata(model_path), load_file(model_path, device)

    def run_network(network_name, x):
        """Returns the output, and the moments after the first convolution at each scale."""
        moments, convolution_index = [], 0
        layers = metadata[f"{network_name}_layout"].split()
        for previous_layer, layer in zip(["pool", *layers], layers, strict=False):
            if layer != "conv":
                x = max_pool2d(x, 2, ceil_mode=True) if layer == "pool" else interpolate(x, None, 2)
                continue
            prefix = f"{network_name}.{convolution_index}"
            padded = pad(x, [1] * 4, "reflect")
            x = conv2d(padded, weights[f"{prefix}.weight"], weights[f"{prefix}.bias"])
            x, convolution_index = x if x.shape[1] == 3 else x.relu(), convolution_index + 1
            if previous_layer == "pool":
                moments.append(compute_moments(x))
        return x, moments

    content_features, content_moments = run_network("encoder", tiles.to(device))
    _, style_moments = run_network("encoder", styles.to(device))
    (content_mean, content_std), (style_mean, style_std) = content_moments[-1], style_moments[-1]
    target = (content_features - content_mean) / content_std * style_std + style_mean
    output_features, output_moments = run_network("encoder", run_network("decoder", target)[0])
    style_loss = sum(
        mse_loss(actual, expected)
        for layer_moments in zip(output_moments, style_moments, strict=True)
        for actual, expected in zip(*layer_moments, strict=True)
    )
    return {"content": mse_loss(output_features, target).item(), "style": style_loss.item()}


def assert_losses_decrease_and_match_pytorch(model_path, device):
    metadata = read_metadata(model_path)
    tiles, styles, _ = read_contact_sheet(model_path.with_suffix(".png"))
    tolerance = 1e-4 if device == "cpu" else 1e-2  # The trainer uses TF32 convolutions on a GPU.
    for name, expected_loss in compute_adain_losses(model_path, tiles, styles, device).items():
        initial_loss = float(metadata[f"held_out_{name}_loss_untrained"])
        print(f"{name} loss from {initial_loss} to {expected_loss}")
        assert float(metadata[f"held_out_{name}_loss"]) == pytest.approx(expected_loss, tolerance)
        assert expected_loss < 0.9 * initial_loss


def test_decoder_learns_for_pretrained_encoder(data_directory, tmp_path, device):
    model_path = tmp_path / "m.safetensors"
    encoder_path = data_directory / "adain/relu4_1_quarter/encoder.pth"
    tiles_directory = data_directory / "tiles/colorectal"
    data_flags = ("--tiles", tiles_directory, "--styles", data_directory / "styles")
    flags = ("--batch", 4, "--crop", 48, "--max-steps", 300, "--device", device)
    run_program("train-style", "--encoder", encoder_path, "--out", model_path, *data_flags, *flags)
    expected_layout = "conv up conv conv conv conv up conv conv up conv conv"
    assert read_metadata(model_path)["decoder_layout"] == expected_layout
    assert_losses_decrease_and_match_pytorch(model_path, device)


def test_decoder_learns_for_random_encoder(tmp_path, device):
    network = Strap(create_encoder((8, 0, 16)), create_decoder(16, (8, 0, 3))).randomize_weights()
    model_path = tmp_path / "m.safetensors"
    tiles_directory = write_images(tmp_path / "tiles", 12, 120)
    data_flags = ("--tiles", tiles_directory, "--styles", write_images(tmp_path / "styles", 12, 70))
    flags = ("--batch", 4, "--crop", 32, "--max-steps", 150, "--device", device)
    weight_flags = network.save_weights(tmp_path)
    run_program("train-style", *weight_flags, "--out", model_path, *data_flags, *flags)
    assert_losses_decrease_and_match_pytorch(model_path, device)
