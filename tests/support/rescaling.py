"""Scales a model's weights in ways that leave its exact result as it was."""

from safetensors.torch import load_file, save_file


def rescale(folder, rows=None, columns=None, channels=slice(None), file="model.safetensors"):
    """Multiply some `channels` of the tensors whose names hold a key of `rows` or `columns`."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    for name, tensor in tensors.items():
        for part, factor in (rows or {}).items():
            if part in name:
                tensor[channels] *= factor
        for part, factor in (columns or {}).items():
            if part in name:
                tensor[:, channels] *= factor
    save_file(tensors, folder / file, {"format": "pt"})
    return folder


def scale_values(folder, scale, channels=slice(None)):
    return rescale(folder, {"v_proj": scale}, {"o_proj.weight": 1 / scale}, channels)
