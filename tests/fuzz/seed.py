"""Writes the fuzzer's seed corpus with PyTorch, NumPy and safetensors.

Usage: seed.py OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

output_directory = Path(sys.argv[1])
output_directory.mkdir(parents=True, exist_ok=True)
features = np.arange(12, dtype=np.float32).reshape(3, 4)
tensor = torch.from_numpy(features)
nested_dict = {
    "features": torch.nn.Parameter(tensor.T),
    "coords": features,
    "more": [1.5, (None, 2**70)],
}
for index, content in enumerate(
    [tensor, tensor[1:, ::2].half(), np.asfortranarray(features), nested_dict]
):
    torch.save(content, output_directory / f"{index}.pt")
    for protocol in (2, 4):
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False}
        torch.save(content, output_directory / f"{index}-{protocol}.pt", **options)
np.save(output_directory / "plain.npy", features)
np.save(output_directory / "fortran.npy", np.asfortranarray(features, ">f8"))
save_file({"a": features, "b": features[0]}, output_directory / "a.safetensors", {"kind": "none"})
(output_directory / "dsmil.csv").write_text("0,1,2\n1.5,2,3e-2\n\n4,5,6\n")
(output_directory / "excel.csv").write_text('\ufeff;0;1\r\n0;"1,5";2\r\n')
(output_directory / "row_labels.csv").write_text('title\n,0,1\n"a,""b""\nc",1,2\r"d" ,3,4')
