"""Downloads from the Hugging Face hub."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

from trainer.units import GIB

log = logging.getLogger(__name__)

REPORT_SECONDS = 20.0


def download(hub_id: str, patterns: list[str]) -> Path:
    """The cached folder. Logs while bytes arrive, so that a slow download is not taken for a hang."""
    from huggingface_hub import constants, snapshot_download

    blobs = Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}", "blobs")
    over = threading.Event()
    threading.Thread(target=_report, args=(hub_id, blobs, _size(blobs), over), daemon=True).start()
    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns))
    finally:
        over.set()


def _report(hub_id: str, blobs: Path, reported: int, over: threading.Event) -> None:
    while not over.wait(REPORT_SECONDS):
        if (size := _size(blobs)) != reported:
            log.info("Downloading %s: %.2f GiB so far.", hub_id, size / GIB)
            reported = size


def _size(folder: Path) -> int:
    total = 0
    for file in folder.glob("*"):
        with suppress(OSError):  # a file is renamed when it is whole
            total += 512 * file.stat().st_blocks  # its length may be set ahead
    return total
