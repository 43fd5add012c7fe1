"""slideaug's own models in plain PyTorch, as a user would paste them into a training script.

tests/python/test_benchmarks.py checks that they compute what slideaug computes.
"""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from bench.strap import compute_moments

STUDENT_PATH = Path(__file__).parents[1] / "models/strap.safetensors"
STYLE_BANK_PATH = STUDENT_PATH.with_name("paintings.styles")

Range = tuple[float, float]


def _create_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


class PairedNetwork(nn.Module):
    """A `paired-gaussian` model for one draw of its first view, whose parameters are in [-1, 1].

    The draw and the standardisation are folded into the layers, outside the timed call. The noise
    on each feature is uniform, which is the cheapest distribution with the right variance.
    """

    def __init__(self, path: Path, view_parameters: Tensor, strength: float) -> None:
        super().__init__()
        tensors = {name.removeprefix("paired."): value for name, value in load_file(path).items()}
        code = torch.zeros(len(tensors["view_scales"]))
        code[1], code[2 : 2 + len(view_parameters)] = 1, view_parameters
        embedding = (tensors["embedding.weight"] @ code + tensors["styles"][0]).relu()
        mean_factor, noise_factor = code @ tensors["view_scales"] * strength

        def apply_layer(name: str, vector: Tensor) -> Tensor:
            return tensors[f"{name}.weight"] @ vector + tensors[f"{name}.bias"]

        mean, scale = tensors["mean"], tensors["scale"]
        input_weight = tensors["input.weight"] / scale
        self.input = _create_linear(input_weight, apply_layer("shift", code) - input_weight @ mean)
        self.expand = _create_linear(tensors["expand.weight"], apply_layer("offset", embedding))
        self.scalar = _create_linear(tensors["scalar.weight"], tensors["scalar.bias"])
        self.project = nn.Buffer((tensors["project.weight"] * mean_factor).T.contiguous())
        self.gain = nn.Buffer((1 + apply_layer("gain", embedding)) * mean_factor)
        self.deviation = nn.Buffer(apply_layer("deviation", embedding) * noise_factor)
        self.output = nn.Buffer((tensors["output"] * scale[:, None]).T.contiguous())
        self.mean, self.tail_scale = nn.Buffer(mean), nn.Buffer(scale * noise_factor * 12**0.5)
        self.mean_factor = float(mean_factor)

    def forward(self, rows: Tensor) -> Tensor:
        linear = self.input(rows)
        hidden = self.expand(linear).relu_()
        row_gain, tail_deviation, axis_factor = self.scalar(hidden).split(1, 1)
        noise = torch.randn_like(linear).mul_(self.deviation).mul_(axis_factor + 1)
        coordinates = noise.addcmul_(linear, self.gain).addmm_(hidden, self.project)
        output = torch.rand_like(rows).sub_(0.5).mul_(self.tail_scale).mul_(tail_deviation)
        row_gain = row_gain * self.mean_factor
        output.addcmul_(rows, row_gain + 1).addcmul_(self.mean, -row_gain)
        return output.addmm_(coordinates, self.output)


class SiteNetwork(nn.Module):
    """A `site` model: one random shift for all rows of a bag."""

    def __init__(self, path: Path, strength: float) -> None:
        super().__init__()
        tensors = load_file(path)
        self.factor = nn.Buffer(tensors["shift"] * tensors["scale"] * strength)

    def forward(self, rows: Tensor) -> Tensor:
        return rows + torch.randn_like(self.factor[:, 0]) @ self.factor


class StudentNetwork(nn.Module):
    """The bundled student, for uint8 (N, 256, 256, 3) tiles and the default content size."""

    def __init__(self) -> None:
        super().__init__()
        tensors = load_file(STUDENT_PATH)

        def create_layers(prefix: str) -> nn.ModuleList:
            layers = nn.ModuleList()
            while (weight := tensors.get(f"{prefix}.{len(layers)}.weight")) is not None:
                bias = tensors[f"{prefix}.{len(layers)}.bias"]
                if weight.ndim == 2:
                    layers.append(_create_linear(weight, bias))
                    continue
                layer = nn.Conv2d(
                    weight.shape[1], len(weight), 3, padding=1, padding_mode="reflect"
                )
                layer.load_state_dict({"weight": weight, "bias": bias})
                layers.append(layer)
            return layers

        self.encoder, self.decoder = create_layers("encoder"), create_layers("decoder")
        self.estimate = create_layers("conditioner.estimate")
        self.modulate = create_layers("conditioner.modulate")
        self.unit = nn.Buffer(tensors["conditioner.unit"])
        self.styles = nn.Buffer(load_file(STYLE_BANK_PATH)["statistics"])

    @staticmethod
    def _run_mlp(layers: nn.ModuleList, *inputs: Tensor) -> Tensor:
        # The last input encodes the upscale factor, and is 0 for a factor of 4.
        hidden = functional.pad(torch.cat(inputs, 1), (0, 1))
        for index, layer in enumerate(layers):
            hidden = layer(functional.gelu(hidden) if index else hidden)
        return hidden

    def forward(self, tiles: Tensor, style_indices: Tensor) -> Tensor:
        maps = functional.pixel_unshuffle(tiles.permute(0, 3, 1, 2).to(self.unit.dtype) / 255, 2)
        for layer in self.encoder:
            maps = layer(maps).relu_()
        mean, deviation = compute_moments(maps)
        deviation = (deviation.square() + 1e-3).sqrt()
        content = self._run_mlp(self.estimate, mean.flatten(1), deviation.log().flatten(1))
        style = (self.styles[style_indices] / self.unit + 0.05).log()
        modulations = self._run_mlp(self.modulate, style, content)
        scales, shifts = modulations.view(len(tiles), 2, len(self.decoder), -1, 1, 1).unbind(1)
        for index, layer in enumerate(self.decoder):
            scale, shift = scales[:, index] + 1, shifts[:, index]
            if index == 0:
                scale = scale / deviation
                shift = shift - mean * scale
            maps = layer(torch.addcmul(shift, maps.relu_() if index else maps, scale))
        pixels = functional.pixel_shuffle(maps, 2).clamp_(0, 1).mul_(255).round_()
        return pixels.byte().permute(0, 2, 3, 1)


class StainJitter(nn.Module):
    """The `stain` view for uint8 (N, H, W, 3) tiles, with each tile's own scales and shifts."""

    def __init__(self, scale_range: Range = (0.8, 1.2), shift_range: Range = (-0.2, 0.2)) -> None:
        super().__init__()
        stains = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
        self.stains, self.unmixing = nn.Buffer(stains), nn.Buffer(-stains.inverse())
        self.scale_range, self.shift_range = scale_range, shift_range

    def forward(self, tiles: Tensor) -> Tensor:
        scales, shifts = torch.empty(2, len(tiles), 1, 3, device=tiles.device)
        logarithms = (tiles.flatten(1, 2) / 255).clamp_(1e-6).log_()
        concentrations = (logarithms @ self.unmixing).relu_()
        concentrations.mul_(scales.uniform_(*self.scale_range)).add_(
            shifts.uniform_(*self.shift_range)
        )
        exponents = (concentrations @ -self.stains).clamp_(max=0).add_(math.log(255))
        return exponents.exp_().round_().byte().view(tiles.shape)
