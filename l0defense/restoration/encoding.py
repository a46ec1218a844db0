"""Lossless encoding of images at their own bit depth."""

from pathlib import Path

from l0defense.restoration.png_chunks import insert_color_chunks
from l0defense.utils.image_files import SUFFIXES_BY_FORMAT
from l0defense.utils.image_io import ICC_PROFILE_FIELD, Raster

_PNG_INTERPRETATIONS = {"uint8": ("b-w", "srgb"), "uint16": ("grey16", "rgb16")}
_SAVE_OPTIONS = {".png": "[compression=2,filter=up]", ".tif": "[compression=deflate,level=2]"}


def select_lossless_suffix(raster: Raster, source: Path) -> str:
    """``".tif"`` for a TIFF ``source`` and for what PNG cannot store, otherwise ``".png"``."""
    fits_png = raster.interpretation in _PNG_INTERPRETATIONS.get(raster.pixels.dtype.name, ())
    return ".png" if fits_png and source.suffix.lower() not in SUFFIXES_BY_FORMAT["TIFF"] else ".tif"


def encode_raster(raster: Raster, suffix: str) -> bytes:
    import pyvips

    pyvips.cache_set_max(0)  # The operation cache would keep earlier images in memory.
    x_resolution, y_resolution = raster.pixels_per_millimeter
    image = pyvips.Image.new_from_array(raster.pixels).copy(
        interpretation=raster.interpretation, xres=x_resolution, yres=y_resolution
    )
    if raster.icc_profile:
        image.set_type(pyvips.GValue.blob_type, ICC_PROFILE_FIELD, raster.icc_profile)
    content = image.write_to_buffer(suffix + _SAVE_OPTIONS[suffix])
    return insert_color_chunks(content, raster.metadata) if suffix == ".png" else content
