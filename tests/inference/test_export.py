"""What an exported file holds, and what it must not."""

from pathlib import Path

import pytest
import torch
from pretend_gpu import Gpu, tagged
from support import ROOT, cli, customers, fit, refused, tiny_model, tiny_stream, write_rows

from cl_replay import Finetune
from cl_replay.inference.export import export
from cl_replay.replay import Ridge

pytestmark = pytest.mark.filterwarnings("ignore")


def ridge_run(npz, **flags):
    model = tiny_model(Finetune(), {"epochs": 1}, freeze_backbone=True, readout=Ridge(random_features=300))
    return fit(model, stream := tiny_stream(npz, scenario="class"), **flags).eval(), stream.test[0].x


@pytest.mark.parametrize("moves_back", [False, True])
def test_after_a_fit_on_a_gpu_all_is_exported_from_the_cpu(npz, monkeypatch, moves_back):
    on_gpu = []

    def spy(module, *_, **__):
        on_gpu.extend(map(tagged, module.state_dict().values()))
        raise KeyboardInterrupt  # torch cannot trace on the pretend GPU.

    monkeypatch.setattr(torch.export, "export", spy)
    with (gpu := Gpu()).active():
        model, _ = ridge_run(npz, **gpu.trainer_flags())
        with pytest.raises(KeyboardInterrupt):
            export(model.to(gpu.device) if moves_back else model, "model.pt2")
        assert on_gpu and not any(on_gpu) and tagged(model.network.mean) == moves_back


@pytest.mark.parametrize("name", ["model.pt2", pytest.param("model.onnx", marks=pytest.mark.slow)])
def test_a_file_holds_no_local_paths(npz, name):
    assert export(ridge_run(npz)[0], name)["files"] == [Path(name)]
    content = Path(name).read_bytes()
    for folder in (ROOT, Path(torch.__file__).parent, Path.cwd()):
        assert str(folder).encode() not in content


@pytest.mark.slow
def test_large_onnx_weights_go_into_a_second_file_that_moves_with_the_first(npz, monkeypatch):
    import onnxruntime

    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
    model, x = ridge_run(npz)
    files = export(model, "out/model.onnx")["files"]
    assert files == sorted(Path("out").iterdir()) == [Path("out/model.onnx"), Path("out/model.onnx.data")]
    Path("out").rename("moved")
    [scores] = onnxruntime.InferenceSession("moved/model.onnx").run(None, {"samples": x.numpy()})
    assert torch.allclose(torch.from_numpy(scores), model(x), atol=1e-4)


def test_an_export_holds_no_value_of_a_single_owner_and_overwrites_no_module_of_yours(capsys):
    rows = [
        row | {"customer": "c0", "plan": "only@example.org"} if n < 9 else row for n, row in enumerate(customers())
    ]
    flags = "--data.label=outcome", "--data.id=customer", "--data.holdout=none", "--model.learning.epochs=1"
    cli("fit", "--config=table", f"--data.source={write_rows('rows.csv', rows)}", *flags, "--run_dir=run")
    cli("export", "--ckpt_path=run/last.ckpt")
    for name in ("model.pt2", "model_inputs.py"):
        assert b"Basic" in Path(name).read_bytes() and b"only@" not in Path(name).read_bytes()
    Path("mine_inputs.py").write_text("# Mine")
    assert "would be lost" in refused(capsys, "export", "--ckpt_path=run/last.ckpt", "--output=mine.pt2")
