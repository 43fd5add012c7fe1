from program import run_program

from manual import inputs


def prepare(session):
    session.get_fixture("require_hub_model")(inputs.RESNET18_REPOSITORY)
    directory = session.directory
    for index, name in enumerate("ab"):
        inputs.write_tiles(directory / "tiles" / name, 20, first_index=20 * index)
    flags = ("--encoder", "resnet18", "--input-size", 64, "--views", "stain")
    run_program("extract", directory / "tiles", *flags, "--out", directory / "bags")
    flags = ("--max-steps", 2, "--out", directory / "models/paired.safetensors")
    run_program("train-denoiser", directory / "bags", *flags)


CHECKS = """
assert augmented_bag.shape == bag.shape and (augmented_bag != bag).any(axis=1).all()
assert (stained_tiles != tiles).any() and (augmented_tiles != tiles).any()
for batch in (next(iter(masked_loader))[0], next(iter(sized_loader))["feats"]):
    assert (batch != bags).any(dim=2).sum(dim=1).tolist() == [6, 4]
assert abs(probabilities.sum() - 1) < 1e-5
assert (mixed_bag == views).all(dim=2).any(dim=0).all()
assert image.shape == (3, 96, 96) and image.dtype == torch.float32
for output_mask in (image_mask.numpy(), result["mask"]):
    assert (output_mask != mask).any() and set(output_mask.flat) == set(mask.flat)
"""


def check(session):
    session.run_python(CHECKS)
