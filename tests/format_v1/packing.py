"""A compact, reproducible encoding of safetensors files that are too large to commit.

A packed file keeps the original header and small tensors byte for byte. It reduces each large
tensor to a mean and a standard deviation, from which unpacking generates pseudo-random values.
"""

import hashlib
import json
import shutil
import zlib

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

PACKED_SUFFIX = ".packed"
CHECKPOINT_PREFIXES = ("weights.", "average.", "best.")


def generate_tensor(name, element_count, mean, deviation):
    """Returns the same bits on every platform: PCG64's raw stream and IEEE 754 are both fixed."""
    # A checkpoint's current, averaged and best weights share a seed, so that they stay close.
    seed_name = name.partition(".")[2] if name.startswith(CHECKPOINT_PREFIXES) else name
    words = np.random.PCG64(zlib.crc32(seed_name.encode())).random_raw(element_count // 8 + 1)
    values = words.view(np.int8)[:element_count].astype(np.float32)
    values += np.float32(0.5)
    values *= deviation / np.float32(74)  # The standard deviation of a uniform byte is 73.9.
    values += mean
    return np.abs(values) if name.startswith("second_moment.") else values


def generate_file_chunks(header_text, packed_tensors):
    header_bytes = header_text.encode()
    yield len(header_bytes).to_bytes(8, "little") + header_bytes
    entries = json.loads(header_text)
    del entries["__metadata__"]
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if name in packed_tensors:
            yield packed_tensors[name]
        else:
            yield generate_tensor(name, np.prod(entry["shape"]), *packed_tensors[f"{name}:moments"])


def pack_file(source_path, output_directory, max_element_count=2048, min_deviation=0):
    """Packs `source_path`, keeping the tensors of at most `max_element_count` elements."""
    with source_path.open("rb") as file:
        header_text = file.read(int.from_bytes(file.read(8), "little")).decode()
    packed_tensors = {}
    for name, tensor in load_file(source_path).items():
        # A paired denoiser's `draws` holds indices, which random values cannot replace.
        if tensor.size <= max_element_count or name == "draws":
            packed_tensors[name] = tensor
        else:
            moments = [tensor.mean(), max(tensor.std(), min_deviation)]
            packed_tensors[f"{name}:moments"] = np.array(moments, np.float32)
    digest = hashlib.sha256()
    for chunk in generate_file_chunks(header_text, packed_tensors):
        digest.update(chunk)
    metadata = {"header": header_text, "sha256": digest.hexdigest()}
    save_file(packed_tensors, output_directory / (source_path.name + PACKED_SUFFIX), metadata)


def restore_file(stored_path, output_path):
    """Copies `stored_path`, or unpacks and verifies its packed form. Returns `output_path`."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    if stored_path.exists():
        return shutil.copyfile(stored_path, output_path)
    packed_path = stored_path.with_name(stored_path.name + PACKED_SUFFIX)
    with safe_open(packed_path, "np") as file:
        metadata = file.metadata()
    digest = hashlib.sha256()
    with output_path.open("wb") as file:
        for chunk in generate_file_chunks(metadata["header"], load_file(packed_path)):
            digest.update(chunk)
            file.write(chunk)
    assert digest.hexdigest() == metadata["sha256"], f"{packed_path} unpacked to different bytes"
    return output_path
