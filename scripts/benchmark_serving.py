"""What a trained model costs to use: a text's answer from its ONNX file, and a verdict beside `predict`."""

import argparse
import contextlib
import io
import runpy
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from benchmark_tables import write_table

from cl_replay.cli.main import main as cl_replay

TEXT = "I still have not received my new card"


def race(name: str, ours, theirs, rounds: int) -> None:
    def seconds(work) -> float:
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            work()
        return time.perf_counter() - start

    pairs = [(seconds(ours), seconds(theirs)) for _ in range(rounds + 1)][1:]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    ratios = [a / b for a, b in pairs]
    print(
        f"{name}: {first:.4g} s against {second:.4g} s, "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def text(checkpoint: str, encoder: str, folder: Path) -> None:
    import onnxruntime
    from transformers import AutoModel

    cl_replay(["export", f"--ckpt_path={checkpoint}", f"--output={folder / 'ours.onnx'}"])
    tokens = runpy.run_path(str(folder / "ours_inputs.py"))["encode"]([TEXT])
    example, of_any_size = torch.ones(2, 9, dtype=torch.long), dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    stock = AutoModel.from_pretrained(encoder).eval()
    torch.onnx.export(stock, (example,), folder / "stock.onnx", dynamic_shapes=[of_any_size], verbose=False)

    def answers(name: str, x):
        session = onnxruntime.InferenceSession(folder / name)
        return lambda: [session.run(None, {session.get_inputs()[0].name: x}) for _ in range(50)]

    race(
        "50 texts, ours against the stock encoder",
        answers("ours.onnx", tokens),
        answers("stock.onnx", tokens.astype("int64")),
        9,
    )


def verdict(rows: int, folder: Path) -> None:
    for name, count in {"old": 2000, "new": 3000, "next": rows}.items():
        write_table(folder / f"{name}.csv", count)
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        cl_replay(["fit", "--config=table", "--data.source=old.csv", "--data.label=y", "--run_dir=old"])
        cl_replay(["fit", "--extend=old", "--data.source=new.csv", "--run_dir=new"])
    flags = [f"--ckpt_path={folder}/new/last.ckpt", f"--input={folder}/next.csv", f"--output={folder}/out.csv"]
    test = partial(cl_replay, ["test", *flags, f"--versus={folder}/old/last.ckpt"])
    race(f"a verdict on {rows:,} rows against predict", test, partial(cl_replay, ["predict", *flags]), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text_checkpoint", help="of a run of the preset text")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=200_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.text_checkpoint:
            text(args.text_checkpoint, args.encoder, Path(folder))
        if args.rows:
            verdict(args.rows, Path(folder))


if __name__ == "__main__":
    main()
