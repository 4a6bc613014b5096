"""A training step stays short enough to read."""

import sys
from pathlib import Path

from support import ROOT, fit, on, tiny_model, tiny_stream

from cl_replay import Concurrent


def test_a_step_of_the_default_method_enters_at_most_eight_of_our_files(npz):
    """From the start of one step to the start of the next, so with the loading of a batch."""
    entered = set()

    def trace(module, batch, number):
        is_watched = module.cursor.task == 1 and number == 3
        sys.setprofile((lambda frame, *_: entered.add(Path(frame.f_code.co_filename))) if is_watched else None)

    fit(tiny_model(Concurrent(), {"batch_size": 8}), tiny_stream(npz), on("on_train_batch_start", trace))
    ours = {file.name for file in entered if file.is_relative_to(ROOT / "cl_replay")}
    assert "classifier.py" in ours and len(ours) <= 8, ours
