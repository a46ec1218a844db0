"""Progress output."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from l0defense.utils.distributed import get_rank_and_world_size


def create_progress_bar(enabled: bool) -> Progress:
    """Create a progress bar on standard error. Only rank 0 renders it."""
    console = Console(stderr=True, markup=False, highlight=False, quiet=not enabled or get_rank_and_world_size()[0] > 0)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )
