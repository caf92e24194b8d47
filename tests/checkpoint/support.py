"""Damage to checkpoints."""

import torch.distributed.checkpoint as dcp


def flip(file, offset, bits=1):
    """Change one byte. A second call restores it."""
    with file.open("r+b") as stream:
        stream.seek(offset)
        (byte,) = stream.read(1)
        stream.seek(offset)
        stream.write(bytes([byte ^ bits]))


def damage_weights(checkpoint, key="output_layer.weight"):
    """Flip one bit in the middle of a tensor's last chunk. Returns the name of its file."""
    places = dcp.FileSystemReader(checkpoint).read_metadata().storage_data
    *_, place = (place for index, place in places.items() if index.fqn == key)
    flip(checkpoint / place.relative_path, place.offset + place.length // 2)
    return place.relative_path


def names_in(root):
    return sorted(path.name for path in root.iterdir() if path.is_dir())
