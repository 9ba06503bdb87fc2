import json
import math

import pytest

from autopar.base.units import parse_amount
from autopar.frontends.cli.sizing import _largest

KEYS = ["devices", "batch", "seq", "mesh", "stages", "microbatches", "step_time", "tokens_per_s", "mfu", "peak_memory"]
WIDE = "--set", "vocab_size=100000", "--set", "hidden_size=256", "--set", "num_hidden_layers=1"


def test_the_fewest_devices_with_days_and_cost(cli, folder):
    job = "tiny llama", *WIDE, "--seq", 16, "--batch", 16, "--memory", "700MiB", "--stages", 1
    rows = cli("fit", *job, "--cluster", "h100", "--tokens", "1B", "--price", 2.5, "--json", "--html", "a.html").json()
    assert [row["devices"] for row in rows] == [2, 4, 8, 16] and list(rows[0]) == [*KEYS, "days", "cost"]
    for row in rows:
        assert row["peak_memory"] <= 700 * 2**20 and 0 < row["mfu"] < 1
        assert row["tokens_per_s"] == pytest.approx(256 / row["step_time"])
        assert row["cost"] == pytest.approx(1e9 / row["tokens_per_s"] / 3600 * row["devices"] * 2.5)
    assert cli("plan", *job, "--cluster", "h100:1", "--precision", "bf16", "--offload", "no").status == 1
    assert (folder / "a.html").read_text().count("<polyline") == 6


def test_one_card_gets_offload_where_nothing_else_fits(cli, tmp_path):
    job = "fit", "tiny llama", *WIDE, "--seq", 16, "--batch", 2, "--memory", "700MiB", "--cluster", "rtx3090:1"
    [row] = cli(*job, "--json").json()
    assert row["host_memory"] > 0 and row["peak_memory"] <= 700 * 2**20
    assert "link to device" in cli(*job, "--html", tmp_path / "fit.html").out
    assert "link to device" in (tmp_path / "fit.html").read_text()
    run = cli(*job, "--host-memory", "10MiB")
    assert run.status == 1 and "host memory is short" in " ".join(run.err.split())


def test_the_longest_sequence_goes_past_the_position_limit(cli):
    run = cli("fit", "tiny llama", "--cluster", "h100:1", "--batch", 1, "--memory", "20MiB")
    assert run.status == 0 and "past the config's position limit, 16" in " ".join(run.out.split()), run.err
    assert "The longest sequence found to fit" in run.out and max(map(len, run.out.splitlines())) <= 80


def test_the_largest_batch_in_one_piece(cli):
    job = "users_models:mlp", "--cluster", "h100:2", "--memory", "100kB", "--microbatches", 1, "--stages", 1
    rows = cli("fit", *job, "--json").json()
    assert [row["batch"] for row in rows] == sorted(row["batch"] for row in rows) and rows[0]["tokens_per_s"] is None
    assert cli("plan", *job, "--precision", "bf16", "--offload", "no", "--batch", 2 * rows[-1]["batch"]).status == 1


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("tiny llama", "--cluster", "h100"), 2, "give --batch"),
        (("tiny llama", "--cluster", "h10", "--batch", 4), 2, "Did you mean 'h100'"),
        (("tiny llama", "--cluster", "h100:2", "--price", 2), 2, "--price needs --tokens"),
        (("tiny llama", "--cluster", "h100:2", "--tokens", "2,5T"), 2, "not a positive number"),
        (("users_models:mlp", "--cluster", "h100:2", "--batch", 4), 2, "do not depend on --seq"),
        (("users_models:mlp", "--cluster", "h100:2", "--memory", "100B"), 1, "No plan"),
    ],
)
def test_questions_without_an_answer(cli, arguments, status, message):
    run = cli("fit", *arguments)
    assert run.status == status and message in run.err


@pytest.mark.parametrize("limit", [1, 2, 3, 5, 40, 64, 100, 200, 1000, 5000])
def test_the_largest_size_is_found_to_within_a_half(limit):
    size, is_limit = _largest(lambda size: size <= limit, 64, 2**20)
    assert is_limit and size <= limit < 1.5 * size + 1


def test_amounts_as_people_type_them():
    typed = ["1T", "300b", " 1.4e12", "$2.50", "1,000,000", "15 T", ".5k", "2,5", "-1", "", "inf"]
    assert list(map(parse_amount, typed)) == [1e12, 3e11, 1.4e12, 2.5, 1e6, 15e12, 500, None, None, None, None]


def test_lora_trains_only_adapters(cli):
    job = "plan", "tiny llama", "--cluster", "h100:2", "--precision", "bf16", "--json"
    params = cli(*job, "--lora", 4).json()["params"]
    trained = {name: param for name, param in params.items() if param["trainable"]}
    assert len(trained) == 2 * 7 * 2 and all("lora_" in name and 4 in p["shape"] for name, p in trained.items())


def test_a_frozen_base_is_priced_in_its_own_bits(cli):
    job = "plan", "tiny llama", "--cluster", "h100:1", "--precision", "bf16", "--lora", 1, "--set", "hidden_size=2048"
    job += "--set", "intermediate_size=4096", "--seq", 8, "--json"
    plans = [cli(*job, *flags).json() for flags in ((), ("--quantize", "int8"), ("--quantize", "nf4"))]
    bases = [sum(math.prod(p["shape"]) for n, p in plan["params"].items() if "base_layer" in n) for plan in plans]
    assert [size / bases[0] for size in bases] == pytest.approx([1, 1, 0.53], rel=0.05)
    assert 2 * bases[0] < plans[0]["peak_memory"] < 3 * bases[0]
    assert plans[2]["peak_memory"] < plans[1]["peak_memory"] < plans[0]["peak_memory"]


def test_a_vision_language_config_says_that_it_has_no_pictures(cli, folder):
    text = json.loads((folder / "tiny llama" / "config.json").read_text())
    vision = {"model_type": "clip_vision_model", "hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    (folder / "llava.json").write_text(
        json.dumps({"model_type": "llava", "text_config": text, "vision_config": vision})
    )
    run = cli("plan", "llava.json", "--cluster", "h100:2", "-q")
    assert run.status == 0 and "without pictures" in run.out and "without pictures" in run.err, run.err
