"""STRAP in plain PyTorch and Pillow: the benchmark baseline and the reference for tests."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

# The output channel count of each convolution. 0 is pooling in an encoder, upsampling in a decoder.
VGG_ENCODER_LAYOUT = (64, 64, 0, 128, 128, 0, 256, 256, 256, 256, 0, 512)
VGG_DECODER_LAYOUT = (256, 0, 256, 256, 256, 128, 0, 128, 64, 0, 64, 3)

# The mean and the standard deviation of each channel.
Moments = tuple[Tensor, Tensor]


def _create_layers(
    input_channel_count: int, layout: tuple[int, ...], resampling_layer: nn.Module
) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for output_channel_count in layout:
        if output_channel_count:
            convolution = nn.Conv2d(input_channel_count, output_channel_count, 3)
            layers += [nn.ReflectionPad2d(1), convolution, nn.ReLU()]
            input_channel_count = output_channel_count
        else:
            layers.append(resampling_layer)
    return layers


def create_encoder(layout: tuple[int, ...] = VGG_ENCODER_LAYOUT) -> nn.Sequential:
    """Returns an encoder whose state dict keys match pytorch-AdaIN's vgg_normalised.pth."""
    pooling = nn.MaxPool2d(2, ceil_mode=True)
    return nn.Sequential(nn.Conv2d(3, 3, 1), *_create_layers(3, layout, pooling))


def create_decoder(
    input_channel_count: int = 512, layout: tuple[int, ...] = VGG_DECODER_LAYOUT
) -> nn.Sequential:
    """Returns a decoder with no ReLU after its last convolution."""
    upsampling = nn.Upsample(scale_factor=2)
    return nn.Sequential(*_create_layers(input_channel_count, layout, upsampling)[:-1])


def _resize_short_side(image: Image.Image, target_size: int) -> Image.Image:
    short_side = min(image.size)
    size = (target_size * image.width // short_side, target_size * image.height // short_side)
    return image.resize(size, Image.Resampling.BILINEAR)


def compute_moments(features: Tensor) -> Moments:
    variance, mean = torch.var_mean(features, (2, 3), keepdim=True)
    return mean, (variance + 1e-5).sqrt()


def compute_psnr(actual: Image.Image, expected: Image.Image) -> float:
    """Returns the peak signal-to-noise ratio of two 8-bit images, in decibels."""
    mean_squared_error = np.mean((np.asarray(actual, float) - np.asarray(expected, float)) ** 2)
    return float(10 * np.log10(255**2 / max(mean_squared_error, 1e-9)))


@dataclass
class Strap:
    encoder: nn.Module
    decoder: nn.Module

    @staticmethod
    def load_relu3_1(weights_directory: Path) -> "Strap":
        """Loads the trained relu3_1 encoder and decoder of Li et al."""
        encoder = create_encoder((64, 64, 0, 128, 128, 0, 256))
        decoder = create_decoder(256, (128, 0, 128, 64, 0, 64, 3))
        encoder.load_state_dict(torch.load(weights_directory / "encoder.pth", "cpu"))
        decoder.load_state_dict(torch.load(weights_directory / "decoder.pth", "cpu"))
        return Strap(encoder, decoder)

    def randomize_weights(self) -> "Strap":
        """Applies seeded Kaiming initialisation, which preserves the scale of activations."""
        torch.manual_seed(0)
        for layer in [*self.encoder.modules(), *self.decoder.modules()]:
            if isinstance(layer, nn.Conv2d):
                layer.reset_parameters()
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        return self

    def to(self, device: str) -> "Strap":
        return Strap(self.encoder.to(device), self.decoder.to(device))

    def save_weights(self, output_directory: Path) -> tuple[object, ...]:
        """Writes both state dicts, and returns the `import-adain` flags that name them."""
        encoder_path = output_directory / "encoder.pth"
        decoder_path = output_directory / "decoder.pth"
        torch.save(self.encoder.state_dict(), encoder_path)
        torch.save(self.decoder.state_dict(), decoder_path)
        return "--encoder", encoder_path, "--decoder", decoder_path

    def _encode_image(self, image: Image.Image) -> Tensor:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()[None] / 255
        features: Tensor = self.encoder(pixels.to(next(self.encoder.parameters()).device))
        return features

    @torch.inference_mode()
    def compute_style_moments(self, style: Image.Image) -> Moments:
        return compute_moments(self._encode_image(_resize_short_side(style, 256)))

    def decode_with_style(
        self, content_features: Tensor, style_moments: Moments, alpha: float = 1
    ) -> Tensor:
        """Applies AdaIN to the encoder's output, blends by `alpha` and decodes to pixels."""
        content_mean, content_std = compute_moments(content_features)
        style_mean, style_std = style_moments
        stylized = (content_features - content_mean) / content_std * style_std + style_mean
        decoded: Tensor = self.decoder(alpha * stylized + (1 - alpha) * content_features)
        return decoded

    @torch.inference_mode()
    def __call__(
        self, tile: Image.Image, style: Image.Image, alpha: float = 1, content_size: int = 1024
    ) -> Image.Image:
        content = _resize_short_side(tile, content_size)
        content_features = self._encode_image(content)
        decoded = self.decode_with_style(content_features, self.compute_style_moments(style), alpha)
        pixels = (decoded[0, :, : content.height, : content.width].clamp(0, 1) * 255).round()
        image = Image.fromarray(pixels.byte().permute(1, 2, 0).cpu().numpy())
        return image.resize(tile.size, Image.Resampling.LANCZOS)
