"""``l0defense restore``."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from l0defense.models import build_defence
from l0defense.restoration.encoding import encode_raster, select_lossless_suffix
from l0defense.restoration.output_paths import plan_output_stems
from l0defense.restoration.pixels import restore_in_place
from l0defense.utils.devices import resolve_device
from l0defense.utils.errors import InputError
from l0defense.utils.files import check_directory_writable, check_overwrite, write_atomically
from l0defense.utils.image_io import MAX_MEGAPIXELS, ImageTooLargeError, Raster, decode_image
from l0defense.utils.progress import create_progress_bar
from l0defense.utils.validation import to_list, validate_number

DEFAULT_DEFENCE = {"name": "ImpulseRepair"}


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """The device and inode, which all names and links of one file share."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else None


def _describe_changes(changed: np.ndarray) -> str:
    count = np.count_nonzero(changed)
    return f"changed {count:,} of {changed.size:,} pixels ({100 * count / changed.size:.3g}%)" if count else "unchanged"


def restore(
    inputs: str | list[str],
    output: str = "restored",
    defence: dict[str, Any] | None = None,
    masks: bool = False,
    megapixels: float = MAX_MEGAPIXELS,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> int:
    """Restore image files, and write them losslessly at their own bit depth, with their alpha and colour profile.

    Each file's number of changed pixels is printed. A file that cannot be restored is
    named and skipped, and the exit code is then 1.

    Args:
        inputs: Image files, or directories of them.
        output: The output directory.
        defence: The layer, as in '{name: PatchwiseIHT, size: 80}'. Default: ImpulseRepair, which replaces only noise.
        masks: Also write NAME.mask.png, which is white where a pixel changed.
        megapixels: Refuse images larger than this.
        device: auto, cpu, cuda, or another torch device.
        overwrite: Replace earlier results. An input is never replaced.
        progress: Show a progress bar.
    """
    torch_device, layer = resolve_device(device), build_defence(defence or DEFAULT_DEFENCE)
    validate_number("megapixels", megapixels, 0)
    output_directory = Path(output).expanduser()
    output_stems = plan_output_stems(to_list(inputs), output_directory)
    check_directory_writable(output_directory)
    protected_ids, skipped_count = {_get_file_id(path) for path in output_stems} - {None}, 0

    def restore_file(path: Path, stem: Path) -> str:
        raster = decode_image(path, megapixels)
        targets = [Path(f"{stem}{suffix}") for suffix in [select_lossless_suffix(raster, path)] + [".mask.png"] * masks]
        for target in targets:
            if _get_file_id(target) in protected_ids:
                raise FileExistsError(f"{target} is an input, or another input's result; choose another output")
            check_overwrite(target, overwrite, "--overwrite")
        changed = restore_in_place(raster.color, layer, torch_device)
        for target, result in zip(targets, (raster, Raster(changed.view(np.uint8) * 255)), strict=False):
            write_atomically(target, encode_raster(result, target.suffix))
            protected_ids.add(_get_file_id(target))
        return f"{path} -> {targets[0]}: {_describe_changes(changed)}"

    with create_progress_bar(progress) as bar:
        for path, stem in bar.track(output_stems.items(), description="Restoring"):
            try:
                summary = restore_file(path, stem)
            except (InputError, OSError) as error:
                skipped_count += 1
                reason = " ".join(str(error).removeprefix(f"cannot read {path}: ").split())
                hint = f", or raise --megapixels {megapixels:g}" * isinstance(error, ImageTooLargeError)
                print(f"Skipped {path}: {reason}{hint}", file=sys.stderr)
            else:
                bar.stop()  # The bar and standard output may share a terminal.
                encoding = sys.stdout.encoding or "utf-8"
                print(summary.encode(encoding, "backslashreplace").decode(encoding))
                bar.start()
    print(f"Restored {len(output_stems) - skipped_count} of {len(output_stems)} images into {output_directory}")
    return int(skipped_count > 0)
