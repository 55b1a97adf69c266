"""A file in, an upright picture of modest size out."""

from PIL import Image, ImageOps


def open_photo(path):
    with Image.open(path) as photo:
        picture = ImageOps.exif_transpose(photo).convert("RGB")
    picture.thumbnail((800, 800))
    return picture


def predictor(inputs):
    # A corrupt file raises here, and the server finds out which one it was.
    return [open_photo(path) for path in inputs]
