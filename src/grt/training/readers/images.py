"""Reads a folder that has a folder of images for each class."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from grt.errors import InputError
from grt.files import reading
from grt.tensors.arrays import Array, listing, shape_text
from grt.training.readers.class_names import ClassNames
from grt.training.readers.examples import MISSING_EXTRA, ExampleKind, Examples, ValueType, in_blocks
from grt.training.readers.rows import folded
from grt_trust.os.text import printable

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow would also try formats that it hands to other programs, such as PostScript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
)
_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".dcm")  # These are no stray files, and are refused.
_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_MODES = {1: "L", 3: "RGB"}


class _Layout(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool


def image_examples(path: str, kind: ExampleKind, names: ClassNames) -> Examples:
    """Lists the folder once, and returns its examples, by class and then by name."""
    layout = _layout(path, kind, names)
    folders = [Path(entry.path) for entry in _entries(Path(path)) if entry.is_dir()]
    loose = [Path(entry.path) for entry in _entries(Path(path)) if not entry.is_dir()]
    if not folders or any(map(_is_image, loose)):
        raise InputError(
            f"{path!r} is a folder, so it must hold a folder of images for each class, and no image beside "
            "them; sort the images into those, or name the data's files"
        )
    if not names.names and {folded(folder.name) for folder in folders} <= _SPLITS:
        raise InputError(
            f"{path!r} holds {listing(folder.name for folder in folders)}, which are no classes; "
            f"give one of them, such as {str(folders[0])!r}"
        )
    total, strays, stray = 0, len(loose), loose[:1]
    for folder in folders:
        try:
            names.see(folder.name, repr(str(folder)))
        except InputError as error:
            raise InputError(f"the folder {str(folder)!r}: {error}") from None
        for file in _files(folder):
            if _is_image(file):
                total += 1
            else:
                strays, stray = strays + 1, stray or [file]
    is_scaled = "float" in kind.fields[0].dtype
    types = [ValueType(np.dtype(np.uint8), 255 if is_scaled else 1), names.type]

    def blocks(count: int) -> Iterator[list[Array]]:
        examples = (
            [_pixels(file, layout), names.values(folder.name)]
            for folder in folders
            for file in filter(_is_image, _files(folder))
        )
        return in_blocks(repr(path), examples, total, kind.fields, types, count)

    scale = "0 to 1" if is_scaled else "0 to 255"
    notes = [f"images are resized to {layout.width} by {layout.height} pixels, with values from {scale}"]
    if stray:
        notes.append(f"files that are no images, such as {str(stray[0])!r}, are left out: {strays:,}")
    return Examples(total, types, blocks, notes=notes, tally={"left_out": strays})


def _layout(path: str, kind: ExampleKind, names: ClassNames) -> _Layout:
    shape = kind.fields[0].shape
    if len(kind.fields) == 2 and names.count:
        match shape:
            case (height, width):
                return _Layout(height, width, 1, True)
            case (channels, height, width) if channels in _MODES:
                return _Layout(height, width, channels, True)
            case (height, width, channels) if channels in _MODES:
                return _Layout(height, width, channels, False)
    takes = ", ".join(f"{field.name!r} of {shape_text(field.shape)}" for field in kind.fields)
    raise InputError(
        f"{path!r} is a folder, which gives an image of 1 or 3 channels and its class, and the model takes "
        f"{takes}; name the data's files"
    )


def _entries(folder: Path) -> Sequence[os.DirEntry[str]]:
    """Returns what a folder holds, other than what systems leave there, in an order that any system gives."""
    try:
        with os.scandir(folder) as found:
            kept = [
                it for it in found if not it.name.startswith(".") and it.name.lower() not in _SYSTEM_NAMES
            ]
    except OSError as error:
        raise InputError(f"cannot read the folder {str(folder)!r}: {error.strerror}; check it") from None
    return sorted(kept, key=lambda entry: (folded(entry.name), entry.name))


def _files(folder: Path, above: Sequence[Path] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        raise InputError(f"the link {str(folder)!r} leads to a folder that holds it; remove the link")
    for entry in _entries(folder):
        if os.path.isdir(entry):  # noqa: PTH112 (a link that leads nowhere raises no error here)
            yield from _files(Path(entry.path), [*above, real])
        else:
            yield Path(entry.path)


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES + _UNREAD_SUFFIXES


def _pixels(file: Path, layout: _Layout) -> Array:
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise InputError(MISSING_EXTRA) from None

    if not file.is_file():
        _refuse(file, "it is not a file")
    with reading(file, "image") as stream, warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(stream, formats=_FORMATS) as stored:  # type: ignore[arg-type]
                image = _opaque(ImageOps.exif_transpose(stored)).convert(_MODES[layout.channels])
        except UnidentifiedImageError:
            _refuse(file, f"it is none of {', '.join(_FORMATS)}")
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise errors of many types.
            _refuse(file, printable(str(error)))
    image = image.resize((layout.width, layout.height), Image.Resampling.BILINEAR)
    resized = np.atleast_3d(np.asarray(image))
    return resized.transpose(2, 0, 1) if layout.channels_first else resized


def _opaque(image: "Image") -> "Image":
    """Returns the image with 8 bits to a channel, and on white where it is transparent."""
    from PIL import Image

    if image.mode == "F":
        raise ValueError("its pixels are floats, which have no known range")
    if image.mode.startswith("I"):  # Pillow would clip these, and not scale them.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _refuse(file: Path, cause: str) -> NoReturn:
    raise InputError(f"cannot read the image {str(file)!r} ({cause}); replace or remove it") from None
