"""TensorBoard event files.

`SummaryWriter` names files by the clock, so a quick restart can sort before its predecessor and lose its curves.
It also writes from a thread, where a full disk goes unnoticed. These files are numbered and written in line.
"""

import io
import json
import time
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

_PREFIX = "events.out.tfevents."


class EventLog:
    """A new event file in a run folder. Whatever earlier files hold from `first_step` on is marked as void."""

    def __init__(self, folder: Path, first_step: int) -> None:
        earlier = [path.name.removeprefix(_PREFIX) for path in folder.glob(f"{_PREFIX}*")]
        number = 1 + max((int(name) for name in earlier if name.isdigit()), default=0)
        self._records = RecordWriter((folder / f"{_PREFIX}{number:010d}").open("xb"))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def scalars(self, step: int, values: dict[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=entries))

    def picture(self, step: int, tag: str, picture: Image.Image) -> None:
        png = io.BytesIO()
        picture.quantize(64, Image.Quantize.FASTOCTREE).save(png, "PNG")  # small, since checksums are slow Python
        image = Summary.Image(height=picture.height, width=picture.width, encoded_image_string=png.getvalue())
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def hyperparameters(self, values: dict[str, Any]) -> None:
        """No experiment is declared, so TensorBoard shows the union of all agents' columns."""
        flat = {
            key: value if isinstance(value, int | float | str) else json.dumps(value) for key, value in values.items()
        }
        self._write(summary=hparams_pb(flat))

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        self._records.close()
