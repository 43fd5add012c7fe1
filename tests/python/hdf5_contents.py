"""Reads HDF5 files into values that tests can compare."""

import h5py
import numpy as np


def read_dataset(path, name="features"):
    with h5py.File(path) as file:
        return file[name][()]


def describe_objects(path):
    """Maps each dataset ("/NAME") and attribute ("/NAME@KEY") to its type, shape and values."""
    descriptions = {}

    def describe_object(_, node):
        for key, value in node.attrs.items():
            attribute = node.attrs.get_id(key)
            values = np.asarray(value).tolist()
            descriptions[f"{node.name}@{key}"] = attribute.dtype, attribute.shape, values
        if isinstance(node, h5py.Dataset):
            descriptions[node.name] = node.dtype, node.shape, np.asarray(node[()]).tolist()

    with h5py.File(path) as file:
        describe_object("", file)
        file.visititems(describe_object)
    return descriptions
