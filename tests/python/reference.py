"""Reference implementations of the denoisers in docs/methods.md, built from the model file alone.

Each reference computes on the `device` passed to its constructor.
"""

import itertools

import numpy as np
import torch
import xxhash
from safetensors.torch import load_file
from torch.nn.functional import gelu

from bench.feature_baselines import UNet

ALPHA_BAR = (1 - torch.linspace(0.0015**0.5, 0.0195**0.5, 1000).double() ** 2).cumprod(0)
SIGMA = (1 / ALPHA_BAR - 1).sqrt()
UINT32_MASK = 0xFFFFFFFF


def compute_philox(key, a, b, c, d):
    """Returns the Philox4x32-10 block for the counter (a, b, c, d)."""
    key_low, key_high = key & UINT32_MASK, key >> 32
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (q >> 32) ^ b ^ key_low, (p >> 32) ^ d ^ key_high
        b, d = q & UINT32_MASK, p & UINT32_MASK
        key_low = (key_low + 0x9E3779B9) & UINT32_MASK
        key_high = (key_high + 0xBB67AE85) & UINT32_MASK
    return a, b, c, d


def derive_random_key(seed, name, epoch):
    digest = 0xCBF29CE484222325  # FNV-1a.
    for byte in name:
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    for value in (digest, epoch):
        a, b, _, _ = compute_philox(seed, value & UINT32_MASK, value >> 32, 0, UINT32_MASK)
        seed = b << 32 | a
    return seed


def generate_noise(rows, seed):
    """Returns the noise that the engine adds to `rows` under the client's default bag key."""
    row_count, feature_count = rows.shape
    hashed_values = rows[:, : max(16, 2**18 // row_count)].astype("<f4")
    bag_key = xxhash.xxh3_64_hexdigest(hashed_values.tobytes(), seed=row_count).encode()
    row_index, block_index = np.indices((row_count, (feature_count + 3) // 4), np.uint64)
    zeros = np.zeros_like(row_index)
    key = derive_random_key(seed, bag_key, 0)
    a, b, c, d = compute_philox(key, row_index, zeros, block_index, zeros)
    column_blocks = []
    for radius_bits, angle_bits in ((a, b), (c, d)):
        radius = np.sqrt(-2 * np.log(((radius_bits >> 9) + 0.5) / 2**23))
        angle = np.pi * ((angle_bits >> 8) / 2**24 - 0.5 + (angle_bits & 1))
        column_blocks += [radius * np.cos(angle), radius * np.sin(angle)]
    return torch.from_numpy(np.hstack(column_blocks)[:, :feature_count])


def compute_relative_error(actual, expected, input_rows):
    """Returns the error as a fraction of the change that the reference makes to `input_rows`."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - input_rows)


class ReferenceDenoiser:
    """The whitened MLP in float64. `view_index` selects the view of a conditional model."""

    def __init__(self, model_path, view_index=None, device="cpu"):
        self.device = device
        self.weights = {
            name: tensor.to(device, torch.float64) for name, tensor in load_file(model_path).items()
        }
        if view_index is not None:
            self.weights["correction.time"][:3] += self.weights["correction.views"][view_index]
        for name in ("mean", "scale", "axes", "variance", "tail_variance", "gain"):
            setattr(self, name, self.weights[name])

    def standardize(self, rows):
        centered = torch.from_numpy(rows).to(self.device) - self.mean
        return (centered / self.scale).where(self.scale > 0, 0)

    def _run_network(self, whitened, sigma):
        weights = {name.removeprefix("correction."): value for name, value in self.weights.items()}
        hidden_size, axis_count = weights["input"].shape
        time_basis = (torch.arange(8).double() * torch.pi * (sigma.log() + 3.3) / 8.5).cos()
        input_gain, output_gain, *biases = (time_basis.to(self.device) @ weights["time"]).split(
            [axis_count, axis_count, *[hidden_size] * 4, axis_count]
        )
        hidden = whitened[:, :axis_count] * (1 + input_gain) @ weights["input"].T + biases[0]
        for block_index in range(3):
            expanded = hidden @ weights[f"block{block_index}.expand"].T + biases[1 + block_index]
            activations = gelu(expanded, approximate="tanh")
            hidden = hidden + activations @ weights[f"block{block_index}.project"].T
        output = (hidden @ weights["output"].T + biases[4]) * (1 + output_gain)
        return torch.nn.functional.pad(output, (0, whitened.shape[1] - axis_count))

    def predict_noise(self, noisy, sigma):
        total_variance = self.variance + sigma**2
        projected = noisy @ self.axes
        correction = self._run_network(projected / total_variance.sqrt(), sigma)
        correction = correction * (self.variance / total_variance).sqrt()
        tail = noisy - projected @ self.axes.T
        tail_noise = sigma * tail / (self.tail_variance + sigma**2)
        return (sigma * projected / total_variance + correction) @ self.axes.T + tail_noise

    def _add_noise(self, rows, seed, executed_step_count, total_step_count):
        """Returns the descending noise levels and the standardized rows at the first level."""
        stride = 1000 // total_step_count
        sigmas = [SIGMA[1 + step * stride] for step in reversed(range(executed_step_count))]
        noise = generate_noise(rows, seed).to(self.device)
        return [*sigmas, SIGMA[0] * 0], self.standardize(rows) + sigmas[0] * noise

    def augment(self, rows, seed, executed_step_count):
        sigmas, noisy = self._add_noise(rows, seed, executed_step_count, 20)
        projected = noisy @ self.axes
        tail = (noisy - projected @ self.axes.T) / (1 + sigmas[0] ** 2 / self.tail_variance).sqrt()
        whitened = projected / (self.variance + sigmas[0] ** 2).sqrt()
        angles = [(sigma / self.variance.sqrt()).atan() for sigma in sigmas]
        for step in range(executed_step_count):
            velocity = self._run_network(whitened, sigmas[step])
            whitened = whitened + (angles[step + 1] - angles[step]) * velocity
        gain = self.gain[executed_step_count - 1]
        denoised = whitened * self.variance.sqrt() * gain @ self.axes.T + tail
        return (denoised * self.scale + self.mean).cpu().numpy()

    def sample_with_ddim(self, rows, seed, executed_step_count, total_step_count):
        """Runs Song et al.'s update with eta = 0, whose small-step limit equals `augment`'s."""
        sigmas, noisy = self._add_noise(rows, seed, executed_step_count, total_step_count)
        alphas = [1 / (1 + sigma**2) for sigma in sigmas]
        x = noisy * alphas[0].sqrt()
        for step in range(executed_step_count):
            noise = self.predict_noise(x / alphas[step].sqrt(), sigmas[step])
            denoised = (x - (1 - alphas[step]).sqrt() * noise) / alphas[step].sqrt()
            x = alphas[step + 1].sqrt() * denoised + (1 - alphas[step + 1]).sqrt() * noise
        return (x * self.scale + self.mean).cpu().numpy()


class ReferenceUNet:
    """The benchmark's convolutional UNet, loaded from a model file.

    The file supplies the center tap of each convolution and the value path of each attention
    layer. The other taps, the queries and the keys stay random: they must not affect the result.
    """

    def __init__(self, model_path, device="cpu"):
        self.device = device
        self.weights = load_file(model_path, device)
        self.mean, self.scale = self.weights["mean"], self.weights["scale"]
        with torch.device(device):
            self.network = UNet(len(self.mean)).eval().requires_grad_(False)
        self._load_layer(self.network.time[0], "time.0")
        self._load_layer(self.network.time[2], "time.2")
        self._load_layer(self.network.out, "out")
        for stage in ("down", "middle", "up"):
            for layer_index, layer in enumerate(getattr(self.network, stage)):
                self._load_layer(layer, f"{stage}.{layer_index}")

    def _copy_weights(self, layer_name, **destinations):
        for tensor_name, destination in destinations.items():
            destination.copy_(self.weights[f"unet.{layer_name}.{tensor_name}"])

    def _load_layer(self, layer, name):
        if isinstance(layer, torch.nn.Linear):
            self._copy_weights(name, weight=layer.weight, bias=layer.bias)
        elif isinstance(layer, torch.nn.Conv1d):
            center_tap = layer.weight[..., layer.kernel_size[0] // 2]
            self._copy_weights(name, weight=center_tap, bias=layer.bias)
        elif isinstance(layer, torch.nn.Sequential):
            self._copy_weights(name, gain=layer[0].weight, shift=layer[0].bias)
            self._load_layer(layer[2], name)
        elif not isinstance(layer, torch.nn.Identity):
            for sublayer_name in ("first", "time", "second", "skip"):
                self._load_layer(getattr(layer, sublayer_name), f"{name}.{sublayer_name}")
            if attention := layer.attention:
                self._load_layer(attention.out_proj, f"{name}.project")
                self._copy_weights(
                    f"{name}.value",
                    gain=layer.norm.weight,
                    shift=layer.norm.bias,
                    weight=attention.in_proj_weight.chunk(3)[2],
                    bias=attention.in_proj_bias.chunk(3)[2],
                )

    def predict_noise(self, noisy, sigma, view_index=0):
        time_bias = self.weights["unet.time.2.bias"] + self.weights["unet.views"][view_index]
        self.network.time[2].bias.copy_(time_bias)
        x, timestep = noisy / (1 + sigma**2).sqrt(), int((SIGMA - sigma).abs().argmin())
        return self.network.predict_noise(x.float()[..., None], timestep)[..., 0]

    def augment(self, rows, seed, executed_step_count, view_index=0, use_network=True):
        """Without `use_network`, returns the result for a network that predicts zero noise."""
        timesteps = [*range(1 + 50 * (executed_step_count - 1), 0, -50), 0]
        x = (torch.from_numpy(rows).to(self.device) - self.mean) / self.scale
        x = x + SIGMA[timesteps[0]] * generate_noise(rows, seed).to(self.device)
        x *= ALPHA_BAR[timesteps[0]].sqrt()
        for timestep, next_timestep in itertools.pairwise(timesteps):
            alpha, next_alpha = ALPHA_BAR[timestep], ALPHA_BAR[next_timestep]
            noise = 0
            if use_network:
                noise = self.predict_noise(x / alpha.sqrt(), SIGMA[timestep], view_index)
            denoised = (x - (1 - alpha).sqrt() * noise) / alpha.sqrt()
            x = next_alpha.sqrt() * denoised + (1 - next_alpha).sqrt() * noise
        return (x * self.scale + self.mean).cpu().numpy()
