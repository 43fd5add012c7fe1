"""The architecture of AugDiff's feature augmenter, in plain PyTorch.

The weights are random, which does not affect the timings.
"""

import torch
from torch import Tensor, nn


def _create_convolution_block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.GroupNorm(32, in_channels), nn.SiLU(), nn.Conv1d(in_channels, out_channels, 3, padding=1)
    )


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, use_attention: bool = True) -> None:
        super().__init__()
        self.first = _create_convolution_block(in_channels, out_channels)
        self.time = nn.Linear(1024, out_channels)
        self.second = _create_convolution_block(out_channels, out_channels)
        self.skip = (
            nn.Conv1d(in_channels, out_channels, 1)
            if in_channels != out_channels
            else nn.Identity()
        )
        self.norm = nn.GroupNorm(32, out_channels)
        self.attention = (
            nn.MultiheadAttention(out_channels, 8, batch_first=True) if use_attention else None
        )

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        hidden = self.first(x) + self.time(time_embedding)[..., None]
        output: Tensor = self.skip(x) + self.second(hidden)
        if self.attention:
            tokens = self.norm(output).mT
            output = output + self.attention(tokens, tokens, tokens, need_weights=False)[0].mT
        return output


class UNet(nn.Module):
    """AugDiff's denoiser over a sequence of length one (Shao et al. 2023), run for 8 steps.

    Submodule names match the tensor names of a `unet` model file.
    """

    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(256, 1024), nn.SiLU(), nn.Linear(1024, 1024), nn.SiLU())
        self.down = nn.ModuleList([nn.Conv1d(width, 256, 3, padding=1)])
        skip_channels = [256]
        for channels in (256, 512, 1024):
            self.down.extend(
                [_ResidualBlock(skip_channels[-1], channels), _ResidualBlock(channels, channels)]
            )
            skip_channels += [channels, channels]
            if channels < 1024:
                self.down.append(nn.Conv1d(channels, channels, 3, stride=2, padding=1))
                skip_channels.append(channels)
        self.middle = nn.ModuleList(
            [_ResidualBlock(1024, 1024), _ResidualBlock(1024, 1024, use_attention=False)]
        )
        self.up = nn.ModuleList()
        previous_channels = 1024
        for channels in (1024, 512, 256):
            for _ in range(3):
                self.up.append(_ResidualBlock(previous_channels + skip_channels.pop(), channels))
                previous_channels = channels
            if channels > 256:
                self.up.append(nn.Conv1d(channels, channels, 3, padding=1))
        self.out = _create_convolution_block(256, width)

    def predict_noise(self, x: Tensor, step: int) -> Tensor:
        angles = step * torch.logspace(0, -4, 129)[:-1].to(x)
        time_embedding = self.time(torch.cat([angles.cos(), angles.sin()]).expand(len(x), -1))
        skip_activations = []
        for layer in self.down:
            x = layer(x, time_embedding) if isinstance(layer, _ResidualBlock) else layer(x)
            skip_activations.append(x)
        for layer in self.middle:
            x = layer(x, time_embedding)
        for layer in self.up:
            if isinstance(layer, _ResidualBlock):
                x = layer(torch.cat([x, skip_activations.pop()], 1), time_embedding)
            else:
                x = layer(x)
        noise: Tensor = self.out(x)
        return noise

    def forward(self, rows: Tensor) -> Tensor:
        x = (rows + torch.randn_like(rows))[..., None]
        # A constant replaces the DDIM coefficients, which do not affect the timings.
        for step in range(351, 0, -50):
            x = x - 0.1 * self.predict_noise(x, step)
        return x[..., 0]
