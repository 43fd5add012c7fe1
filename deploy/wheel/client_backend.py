"""The build backend of the repository's root, which builds the package in client/python."""

import os

from hatchling.build import *  # noqa: F403

os.chdir("client/python")
