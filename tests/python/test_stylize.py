"""AdaIN stylization, compared with PyTorch and Pillow."""

import re

import numpy as np
import pytest
import torch
from images import create_image
from PIL import ExifTags, Image, ImageOps
from program import Server, import_adain_model, run_expecting_failure, run_program

from bench.strap import VGG_ENCODER_LAYOUT, Strap, compute_psnr, create_decoder, create_encoder


def load_quarter_width_network(weights_directory):
    network = Strap(
        create_encoder(tuple(channel_count // 4 for channel_count in VGG_ENCODER_LAYOUT)),
        create_decoder(128, (64, 0, 64, 64, 64, 32, 0, 32, 16, 0, 16, 3)),
    )
    for module_name, module in (("encoder", network.encoder), ("decoder", network.decoder)):
        weights = torch.load(weights_directory / f"{module_name}.pth", "cpu", weights_only=False)
        weights = weights.get("model", weights)
        layer_names = sorted(
            {name.split(".")[0] for name in weights if re.fullmatch(r"conv\d+\.bias", name)},
            reverse=module_name == "decoder",
        )
        tensors = [weights[f"{name}.{kind}"] for name in layer_names for kind in ("weight", "bias")]
        module.load_state_dict(dict(zip(module.state_dict(), tensors, strict=True)))
    return network


NETWORK_LOADERS = {"relu3_1": Strap.load_relu3_1, "relu4_1_quarter": load_quarter_width_network}


def create_real_cases(data_directory, network):
    """Yields the `stylize` flags for a real tile and style, and the network's result."""
    style_paths = sorted((data_directory / "styles").glob("*.jpg"))[::3]
    cases = [
        ("colorectal", 1, 1024),
        ("panda", 0.6, 512),
        ("idc", 1, 333),
        ("osteosarcoma", 1, 512),
    ]
    for (dataset_name, alpha, content_size), style_path in zip(cases, style_paths[:4], strict=True):
        paths = (data_directory / "tiles" / dataset_name).rglob("*")
        tile_path = min(path for path in paths if path.suffix in (".png", ".jpg", ".jpeg"))
        tile, style = (Image.open(path).convert("RGB") for path in (tile_path, style_path))
        flags = (tile_path, "--style", style_path, "--alpha", alpha, "--content-size", content_size)
        yield flags, network(tile, style, alpha, content_size)


@pytest.mark.parametrize("network_name", NETWORK_LOADERS)
def test_real_tiles_match_pytorch_and_pillow(data_directory, tmp_path, device, network_name):
    weights_directory, output_path = data_directory / "adain" / network_name, tmp_path / "out.png"
    model_path = import_adain_model(weights_directory, tmp_path)
    network = NETWORK_LOADERS[network_name](weights_directory).to(device)
    cases = list(create_real_cases(data_directory, network))
    for precision, min_psnr in (("fp32", 45), ("auto", 35)):
        with Server(model_path, "--device", device, "--precision", precision) as server:
            for flags, expected in cases:
                server_flags = ("--server", server.address, "--overwrite")
                stdout = run_program("stylize", *flags, "--out", output_path, *server_flags)
                psnr = compute_psnr(Image.open(output_path), expected)
                print(f"{psnr:.1f} dB, {flags[0].name}, {stdout.split('; ')[1]}", end="")
                assert psnr > min_psnr
            if device == "cpu":
                assert server.read_peak_memory_bytes() < 2e9


def test_full_vgg_encoder_is_truncated_at_relu4_1(tmp_path, device):
    encoder = create_encoder((*VGG_ENCODER_LAYOUT, 512, 512, 512, 0, 512))
    network, model_path = Strap(encoder, create_decoder()), tmp_path / "m.safetensors"
    weight_flags = network.randomize_weights().save_weights(tmp_path)
    run_program("import-adain", *weight_flags, "--out", model_path)
    tile, style = create_image(45, 31), create_image(40, 40, 1)
    tile.save(tmp_path / "tile.png")
    style.save(tmp_path / "style.png")
    file_flags = (tmp_path / "tile.png", "--out", tmp_path / "out.png", "--model", model_path)
    style_flags = ("--style", tmp_path / "style.png", "--content-size", 75)
    run_program("stylize", *file_flags, *style_flags, "--precision", "fp32", "--device", device)
    expected = Strap(encoder[:31], network.decoder).to(device)(tile, style, 1, 75)
    assert np.asarray(expected).std((0, 1)).max() > 5
    assert compute_psnr(Image.open(tmp_path / "out.png"), expected) > 45


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_server_recovers_after_exceeding_gpu_memory_limit(tmp_path, device):
    # One 64-channel fp32 activation takes 256 MiB at the warm-up's 1024 px, and 1 GiB at 2048 px.
    network = Strap(create_encoder((64, 64, 0, 16)), create_decoder(16, (8, 0, 3)))
    model_path, output_path = tmp_path / "m.safetensors", tmp_path / "out.png"
    weight_flags = network.randomize_weights().save_weights(tmp_path)
    run_program("import-adain", *weight_flags, "--out", model_path)
    tile, style = create_image(64, 64), create_image(64, 64, 1)
    tile.save(tmp_path / "tile.png")
    style.save(tmp_path / "style.png")
    expected = network.to(device)(tile, style, 1, 128)
    flags = ("--device", device, "--precision", "fp32", "--gpu-memory", "2000MiB")
    with Server(model_path, *flags) as server:
        file_flags = (
            tmp_path / "tile.png",
            "--style",
            tmp_path / "style.png",
            "--out",
            output_path,
        )
        command = ("stylize", *file_flags, "--server", server.address, "--retry-for", 0)
        for _ in range(2):
            assert "out of memory" in run_expecting_failure(*command, "--content-size", 2048)
            assert not output_path.exists()
            run_program(*command, "--content-size", 128)
            assert compute_psnr(Image.open(output_path), expected) > 45
            output_path.unlink()


def test_mismatched_encoder_and_decoder_are_rejected(tmp_path):
    Strap(create_encoder((8, 0, 16)), create_decoder(32, (8, 0, 3))).save_weights(tmp_path)
    encoder_path, decoder_path = tmp_path / "encoder.pth", tmp_path / "decoder.pth"

    def get_import_error(encoder_path, decoder_path):
        flags = ("--encoder", encoder_path, "--decoder", decoder_path)
        return run_expecting_failure("import-adain", *flags, "--out", tmp_path / "m.safetensors")

    assert "the encoder and the decoder do not match" in get_import_error(
        encoder_path, decoder_path
    )
    assert "is it the decoder?" in get_import_error(decoder_path, encoder_path)
    encoder_path.write_bytes(encoder_path.read_bytes()[:-200])
    assert "encoder.pth" in get_import_error(encoder_path, decoder_path)
    assert not (tmp_path / "m.safetensors").exists()


def write_image_variants(lossless_directory, lossy_directory):
    image, translucent_image = create_image(59, 33), create_image(59, 33)
    translucent_image.putalpha(create_image(59, 33, 2).convert("L"))
    rotation_exif = Image.Exif()
    rotation_exif[ExifTags.Base.Orientation] = 6
    image.convert("L").save(lossless_directory / "gray.png")
    translucent_image.convert("LA").save(lossless_directory / "gray-alpha.png")
    image.convert("P").save(lossless_directory / "palette.PNG")
    image.convert("P").save(lossless_directory / "palette-alpha.png", transparency=100)
    translucent_image.save(lossless_directory / "alpha.png")
    translucent_image.save(lossless_directory / "alpha.tif")
    pixels_16_bit = np.asarray(image.convert("L")).astype(np.uint16) * 257
    Image.fromarray(pixels_16_bit).save(lossless_directory / "16-bit.png")
    image.convert("CMYK").save(lossless_directory / "cmyk.tif")
    image.save(lossless_directory / "rotated.png", exif=rotation_exif)
    image.save(lossless_directory / "rotated.tif", exif=rotation_exif)
    image.save(lossless_directory / "lzw.tiff", compression="tiff_lzw")
    Image.new("RGB", (1, 1), "red").save(lossless_directory / "one-pixel.bmp")
    Image.new("RGB", (64, 64), "white").save(lossless_directory / "white.png")
    image.convert("CMYK").save(lossy_directory / "cmyk.jpg", quality=95)
    image.save(lossy_directory / "progressive.JPEG", progressive=True)
    image.save(lossy_directory / "rotated.jpg", exif=rotation_exif)
    image.save(lossy_directory / "rotated.webp", exif=rotation_exif)


def load_as_rgb(path):
    """Applies the EXIF orientation, reduces to 8 bits and composites onto white."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def test_image_variants_match_their_rgb_copies(server, tmp_path):
    def stylize_path(input_path, output_path):
        flags = (
            "--server",
            server.address,
            "--style",
            tmp_path / "style.png",
            "--content-size",
            64,
        )
        run_program("stylize", input_path, "--out", output_path, *flags)

    for name in ("lossless", "lossy", "rgb"):
        (tmp_path / name).mkdir()
    write_image_variants(tmp_path / "lossless", tmp_path / "lossy")
    create_image(50, 50, 1).save(tmp_path / "style.png")
    # A directory's outputs keep their input formats, so lossy inputs get PNG outputs individually.
    output_directory = tmp_path / "actual"
    output_paths = {path: output_directory / path.name for path in tmp_path.glob("lossless/*")}
    stylize_path(tmp_path / "lossless", output_directory)
    for path in tmp_path.glob("lossy/*"):
        output_paths[path] = output_directory / f"{path.name}.png"
        stylize_path(path, output_paths[path])
    for path in output_paths:
        load_as_rgb(path).save(tmp_path / f"rgb/{path.name}.png")
    stylize_path(tmp_path / "rgb", tmp_path / "expected")
    for path, output_path in output_paths.items():
        actual, expected = (
            Image.open(output_path),
            Image.open(tmp_path / f"expected/{path.name}.png"),
        )
        assert actual.size == expected.size == load_as_rgb(path).size, path.name
        assert compute_psnr(actual, expected) >= 38, path.name


def test_directory_results_match_locally_and_remotely_and_skip_invalid_files(
    models_directory, server, tmp_path
):
    for name in ("tiles/a", "styles"):
        directory = tmp_path / name
        directory.mkdir(parents=True)
        for index in range(5):
            create_image(40, 40, len(name) + index).save(directory / f"{index}.png")
        truncated_path = directory / "2-truncated.jpg"
        create_image(300, 300).save(truncated_path)
        truncated_path.write_bytes(truncated_path.read_bytes()[:-500])
        (directory / "notes.txt").write_text("not an image")
    flags = (tmp_path / "tiles", "--style", tmp_path / "styles", "--seed", 1, "--content-size", 64)
    for name, backend_flags in (
        ("local", ("--model", models_directory / "tiles.safetensors")),
        ("remote", ("--server", server.address)),
    ):
        message = run_expecting_failure("stylize", *flags, "--out", tmp_path / name, *backend_flags)
        assert "2 files were skipped" in message
        assert "tiles/a/2-truncated.jpg" in message
        assert "styles/2-truncated.jpg" in message
        assert len(list((tmp_path / name / "a").iterdir())) == 5
    for index in range(5):
        results = (Image.open(tmp_path / name / f"a/{index}.png") for name in ("local", "remote"))
        assert compute_psnr(*results) > 50


def stylize_with_eight_threads(directory):
    flags = ("--out", directory / "out.png", "--seed", 0, "--threads", 8, "--device", "cpu")
    run_program("stylize", directory / "in.png", *flags)
    return np.asarray(Image.open(directory / "out.png"))


def test_openmp_settings_do_not_change_results(tmp_path, monkeypatch):
    Image.effect_noise((96, 96), 40).convert("RGB").save(tmp_path / "in.png")
    expected = stylize_with_eight_threads(tmp_path)
    for setting in ("OMP_THREAD_LIMIT=1", "OMP_DYNAMIC=true", "OMP_MAX_ACTIVE_LEVELS=0"):
        with monkeypatch.context() as environment:
            environment.setenv(*setting.split("="))
            actual = stylize_with_eight_threads(tmp_path)
        np.testing.assert_allclose(actual, expected, atol=1, err_msg=setting)
