"""Runs a PyTorch module in common CPU inference engines, with their default settings."""

import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor


def compile_for_engines(
    module: torch.nn.Module, inputs: tuple[Tensor, ...], thread_count: int
) -> dict[str, Callable[..., object]]:
    """Maps each engine's name to a function of tensors that have the shapes of `inputs`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import openvino

    onnxruntime.disable_telemetry_events()
    input_names = [f"input_{index}" for index in range(len(inputs))]
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    # The exporter warns of every in-place operation that it rewrites.
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        onnx_path = Path(directory, "model.onnx")
        torch.onnx.export(module, inputs, onnx_path, input_names=input_names, dynamo=False)
        onnx_session = onnxruntime.InferenceSession(onnx_path, session_options)
        openvino_model = openvino.Core().compile_model(
            onnx_path, "CPU", {"INFERENCE_NUM_THREADS": thread_count}
        )

    def name_arrays(tensors: tuple[Tensor, ...]) -> dict[str, object]:
        return {name: tensor.numpy() for name, tensor in zip(input_names, tensors, strict=True)}

    torch.compiler.reset()
    return {
        "torch.compile": torch.inference_mode()(torch.compile(module, dynamic=False)),
        "ONNX Runtime": lambda *tensors: onnx_session.run(None, name_arrays(tensors))[0],
        "OpenVINO": lambda *tensors: openvino_model(name_arrays(tensors), share_outputs=True)[0],
    }
