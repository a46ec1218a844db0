"""The commands, as a user runs them."""

import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import l0defense as l0
from l0defense.cli.parser import list_builtin_configs, parse_options
from l0defense.data import SAMPLE, open_images
from l0defense.evaluation import load_results
from l0defense.training import Objective, train
from l0defense.utils.files import lock_output

STORED = Path(__file__).parents[1] / "stored"
FACTORY = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(x.mean((2, 3)))
"""


def create_train_command(data, output, *options):
    return ["train", "--data.source", data, "--defence", "{name: Repair, k: 20, t: 4}", "--output", output, *options]


def create_evaluate_command(model, output, *options):
    return ["evaluate", "--model", model, "--preset", "quick", "--pixels", 2, "--output", output, *options]


def test_image_directory_to_onnxruntime(cli, image_directory, tmp_path, monkeypatch):
    data, checkpoint, calls = (shutil.copytree(image_directory, tmp_path / "data"), tmp_path / "mine.safetensors", [])
    markup = "<img src=x onerror=alert(1)> [bold]$\\x$"
    for split in ("train", "test"):
        (data / split / "cat").rename(data / split / f"cat{markup}")
    shutil.rmtree(data / "test" / "ant")

    def interrupt_tenth_step(*arguments, forward=Objective.forward):
        calls.append(None)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return forward(*arguments)

    monkeypatch.setattr(Objective, "forward", interrupt_tenth_step)
    command = create_train_command(data, checkpoint, "--recipe.batch_size", 8, "--data.size", 12, 12)
    assert cli(*command)[0] == 130 and not checkpoint.exists()
    code, _, log = cli(*command)
    assert code == 0 and "Resuming" in log and not list(tmp_path.glob("*.unfinished"))
    assert "--overwrite" in cli(*command)[2]

    named = checkpoint.rename(tmp_path / f"{markup}.safetensors")
    command = create_evaluate_command(
        named, tmp_path / "out", "--data.source", data, "--baselines", "--attacker", "both"
    )
    code, table, _ = cli(*command, "--threshold", 0.9)
    records = load_results(tmp_path / "out" / "results.json")
    assert code == 0 and markup in table and [r["defence"] for r in records] == ["Repair(k=20, t=4)", None, "Median()"]
    assert set(records[0]["labels"]) == {1, 2} and records[0]["clean"]["accuracy"] == 1
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "results.json"]
    assert cli(*command)[0] == 2

    assert cli("report", tmp_path / "out" / "results.json", "--output", tmp_path / "page.html")[0] == 0
    parser, sources, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda _, attributes: sources.extend(
        v for name, v in attributes if name in ("src", "href")
    )
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text("utf-8"))
    assert len(sources) > 20 and all(source.startswith("data:image/") for source in sources)
    assert any(f"cat{markup}/" in text for text in texts)

    model, x = l0.load(named), torch.rand(5, 3, 12, 12)
    torch.onnx.export(model, (x[:2],), tmp_path / "model.onnx", input_names=["x"], dynamic_shapes=({0: "batch"},))
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(x), atol=1e-3, rtol=1e-3)


def test_own_classifier_is_fine_tuned_and_evaluated(cli, image_directory, tmp_path):
    (tmp_path / "mine.py").write_text(FACTORY)
    torch.save({"linear.weight": 9 * torch.eye(3), "linear.bias": torch.zeros(3)}, tmp_path / "weights.pt")
    classifier, weights = ["--classifier", f"{tmp_path / 'mine.py'}:Net"], ["--weights", tmp_path / "weights.pt"]
    assert (
        cli(*create_train_command(image_directory, tmp_path / "model", *classifier, *weights, "--recipe.epochs", 1))[0]
        == 0
    )
    command = create_evaluate_command(
        tmp_path / "model", tmp_path / "a", "--data.source", image_directory, "--threshold", 1
    )
    assert "--classifier" in cli(*command)[2] and cli(*command, *classifier)[0] == 0
    bare = [
        "evaluate",
        *classifier,
        *weights,
        "--data.source",
        image_directory,
        "--output",
        tmp_path / "b",
        "--preset",
        "quick",
    ]
    code, _, log = cli(*bare, "--pixels", 250, "--threshold", 0.5, "--defence", "{name: Median}", "{name: none}")
    assert code == 1 and "below 50.0%" in log


def test_two_processes_match_one_process(cli, image_directory, tmp_path):
    def run_torchrun(*arguments):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        subprocess.run(
            [*launcher, "--master-port=29631", "-m", "l0defense", *map(str, arguments)], check=True, timeout=240
        )

    options = ["--recipe.epochs", 2, "--recipe.batch_size", 8, "--recipe.optimizer", "sgd", "--validation", 0]
    run_torchrun(*create_train_command(image_directory, tmp_path / "two", *options))
    cli(*create_train_command(image_directory, tmp_path / "one", *options))
    torch.testing.assert_close(*(l0.load(tmp_path / name).state_dict() for name in ("one", "two")))

    options = ["--data.source", SAMPLE, "--samples", 10, "--batch_size", 4, "--pixels", 12]
    run_torchrun(*create_evaluate_command("fashion-mnist-iht", tmp_path / "a", *options))
    cli(*create_evaluate_command("fashion-mnist-iht", tmp_path / "b", *options))
    two, one = (load_results(tmp_path / name / "results.json")[0] for name in "ab")
    assert two["clean"]["predictions"] == one["clean"]["predictions"]
    assert two["adaptive"][0]["outcomes"] == one["adaptive"][0]["outcomes"]


def test_demo(cli, tmp_path):
    code, table, _ = cli("demo", "--samples", 10, "--output", tmp_path / "demo.png")
    assert code == 0 and "Adaptive attacker" in table and Image.open(tmp_path / "demo.png").width > 200
    Image.new("L", (1, 1)).save(tmp_path / "photo.png")
    assert cli("demo", "--output", tmp_path / "photo.png")[0] == 2


@pytest.mark.parametrize("model", [[], ["--model", "fashion-mnist-iht"]])
def test_choose_suggests_settings_that_keep_the_signal(cli, tmp_path, model):
    code, table, _ = cli(
        "choose", "--data.source", SAMPLE, "--k", 1, 60, "--t", 20, 600, "--output", tmp_path / "a.png", *model
    )
    assert code == 0 and "Suggestion: Repair(k=60, t=20" in table and Image.open(tmp_path / "a.png").width > 200


def test_the_robust_recipe_takes_levels_and_needs_a_classifier_that_reads_them(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nfrom l0defense.layers.thermometer import Thermometer\n"
        "def bare(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))\n"
        "def coded(): return nn.Sequential(Thermometer([0, 0.1, 1]), nn.Flatten(), nn.Linear(2 * 784, 10))\n"
    )
    output = tmp_path / "model.safetensors"
    arguments = ["train", "--config", "fashion-mnist-robust", "--data.source", SAMPLE, "--recipe.epochs", 1]
    arguments += ["--output", output, "--defence.levels", 0, 0.1, 1]
    code, _, error = cli(*arguments, "--classifier", f"{tmp_path}/net.py:bare")
    assert code == 2 and "has no Thermometer" in error and not output.exists()
    assert cli(*arguments, "--classifier", f"{tmp_path}/net.py:coded")[0] == 0
    assert l0.load(output)[0].levels == [0, 0.1, 1]


def test_configs_saved_on_windows_and_overrides_in_any_order(tmp_path):
    text = list_builtin_configs()["mnist-iht"].read_text() + "  learning_rate: 1e-3\n"
    (tmp_path / "a.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    options = parse_options(
        train, "train", ["--recipe.epochs", "3", "--config", str(tmp_path / "a.yaml"), "--defence.t", "7"]
    )
    assert (options["recipe"].learning_rate, options["recipe"].epochs) == (0.001, 3)
    assert options["defence"] == {"name": "IHT", "k": 40, "t": 7}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --config typo.yaml", "epocs"),
        ("train --config hollow.yaml", "no data is named"),
        ("train --config nowhere.yaml", "mnist-iht"),
        ("train --config mnist-iht --defence.kk 3", "'kk' is unknown"),
        ("train --config mnist-iht --data.source nowhere", "no data at nowhere"),
        (f"train --config mnist-iht --data.source {SAMPLE} --defence.k 900", "k <= 784"),
        ("train --config mnist-iht --recipe.epochs 0", "epochs >= 1"),
        ("train --config mnist-iht --output typo.yaml/model", "cannot write"),
        ("train --config mnist-iht --device cuda:99", "not available"),
        ("evaluate --model typo.yaml", "not a safetensors file"),
        ("evaluate --model mnist-iht --data.source IMAGES", "takes 1x28x28 images and the data has 3x16x16"),
        (f"evaluate --model mnist-iht --data.source {SAMPLE}", "not among the model's 10 classes"),
        (f"evaluate --model fashion-mnist-iht --data.source {SAMPLE} --threshold 80", "threshold <= 1"),
        ("evaluate", "no model is named"),
        ("report --results typo.yaml", "not JSON"),
    ],
)
def test_invalid_input_gets_one_line_that_names_the_cause(
    cli, arguments, cause, image_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("hollow.yaml").write_text("output: a\ndata:\ndefence: {name: none}\n")
    Path("typo.yaml").write_text("recipe:\n  epocs: 3\n")
    code, _, message = cli(*[image_directory if argument == "IMAGES" else argument for argument in arguments.split()])
    assert code == 2 and cause in message and message.count("\n") == 1


def test_heavy_dependencies_are_imported_lazily():
    code = (
        "import sys, l0defense.cli; assert 'torch' not in sys.modules; l0defense.IHT;"
        "assert not {'numba', 'triton', 'foolbox', 'matplotlib', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_version_1_checkpoint_reproduces_its_stored_predictions():
    (record,) = load_results(STORED / "results-v1.json")
    model, images = (
        l0.load(STORED / "model-v1.safetensors"),
        open_images(SAMPLE, "test").split(len(record["labels"]))[0],
    )
    assert model.metadata["classes"] == record["classes"] and model[0].start == "clipped"
    assert repr(model[0]).replace("start='clipped', ", "") == record["defence"]  # That start was the default.
    assert model(images[:]).argmax(1).tolist() == record["clean"]["predictions"]


def test_folders_named_by_wordnet_id_get_their_imagenet_labels(cli, tmp_path):
    for name in ("n04442312", "n01443537"):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("L", (300, 260), 90).save(tmp_path / "data" / name / "a.jpg")
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pt")
    net = ["--classifier", "timm:test_resnet", "--weights", tmp_path / "weights.pt", "--data.source", tmp_path / "data"]
    assert cli("patch", *net, "--target", "Toaster", "--steps", 1, "--output", tmp_path / "patch.png")[0] == 0
    assert "names 2 of" in cli("patch", *net, "--target", "maillot", "--output", tmp_path / "other.png")[2]
    for directory in (tmp_path / "data").iterdir():  # evaluate excludes the images that the patch was trained on.
        Image.new("L", (300, 260), 120).save(directory / "b.jpg")
    assert (
        cli("evaluate", *net, "--patch", tmp_path / "patch.png", "--attacker", "unaware", "--output", tmp_path)[0] == 0
    )
    (record,) = load_results(tmp_path / "results.json")
    assert sorted(record["labels"]) == [1, 859] and record["patches"][0]["target"] == 859


@pytest.mark.parametrize("name", list_builtin_configs())
def test_builtin_config_trains_the_model_that_it_names(cli, tmp_path, name):
    options, output = parse_options(train, "train", ["--config", name]), tmp_path / "model.safetensors"
    channels, side = (1, 28) if "mnist" in name else (3, 32)
    np.savez(tmp_path / "data.npz", x_train=torch.rand(8, channels, side, side), y_train=np.arange(8) % 2)
    overrides = ["--recipe.epochs", 1, "--adversary.steps", 1, "--validation", 0.25, "--output", output]
    if options["defence"]["name"] == "CAD":  # It needs more images to fit its rules.
        np.savez(tmp_path / "data.npz", x_train=torch.rand(32, channels, side, side), y_train=np.arange(32) % 2)
        overrides += ["--defence.false_alarms", 0.2]
    if ":" in options["classifier"]:  # Pretrained weights need the network.
        overrides += ["--classifier", "small-cnn"]
    code, _, log = cli("train", "--config", name, "--data.source", tmp_path / "data.npz", *overrides)
    assert code == 0, log
    model = l0.load(output)
    assert options["defence"]["name"].replace("none", "Identity") in [type(part).__name__ for part in model.modules()]
    assert model(torch.rand(3, *model.metadata["image_shape"])).shape == (3, 2)


def test_baseline_rows_name_the_defences_that_remain(cli, tmp_path):
    options = ["--data.source", SAMPLE, "--samples", 2, "--pixels", 0, "--baselines"]
    for name, expected in {
        "fashion-mnist-iht": ["no defence", "Median()"],
        "fashion-mnist-robust": [
            "adversarial training + thermometer code only",
            "Median() + adversarial training + thermometer code",
        ],
    }.items():
        assert cli(*create_evaluate_command(name, tmp_path / name, *options))[0] == 0
        names = [record["name"] for record in load_results(tmp_path / name / "results.json")]
        assert names == [name, *(f"{name}, {suffix}" for suffix in expected)]


def test_second_run_on_the_same_output_is_refused(cli, tmp_path):
    command = create_evaluate_command("fashion-mnist-iht", tmp_path, "--data.source", SAMPLE, "--samples", 1)
    with lock_output(tmp_path / "results.json"):
        code, _, message = cli(*command, "--overwrite")
    assert code == 2 and "another run is writing" in message and list(tmp_path.iterdir()) == []
    assert cli(*command)[0] == 0


def test_certify_writes_results_and_a_report(cli, image_directory, tmp_path):
    (tmp_path / "mine.py").write_text(FACTORY)
    torch.save({"linear.weight": 9 * torch.eye(3), "linear.bias": torch.zeros(3)}, tmp_path / "weights.pt")
    command = ["certify", "--classifier", f"{tmp_path / 'mine.py'}:Net", "--weights", tmp_path / "weights.pt"]
    command += ["--data.source", image_directory, "--output", tmp_path / "out"]
    code, _, message = cli(*command)
    assert code == 2 and "PartitionVote" in message
    code, table, _ = cli(
        *command, "--defence", "{name: PartitionVote, stride: 3}", "--pixels", 4, 5, "--threshold", 0.5
    )
    (record,) = load_results(tmp_path / "out" / "results.json")
    assert code == 1 and record["certified"]["radii"] == [4] * 12 and "Proved lower bounds" in table
    assert [score["accuracy"] for score in record["certified"]["budgets"]] == [1, 0]
    assert "Proved lower bounds" in (tmp_path / "out" / "report.html").read_text()
