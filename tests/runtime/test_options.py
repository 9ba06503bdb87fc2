import pytest
import torch

import autopar
from autopar.plan.options import Options, parse_memory, parse_options


@pytest.mark.parametrize(
    ("typed", "size_bytes"),
    [
        ("40GB", 40 * 10**9),
        ("40 GiB", 40 * 2**30),
        ("\ufeff1.5 gib\r\n", 3 * 2**29),
        ("512MiB", 2**29),
        ("1e9", 10**9),
        ("1_000 B", 1000),
        (12345, 12345),
        (2.5e9, 25 * 10**8),
    ],
)
def test_memory_as_people_type_it(typed, size_bytes):
    assert parse_memory(typed) == size_bytes


def test_untidy_values_equal_clean_ones():
    untidy = {"strategy": " TP + Zero3", "precision": torch.bfloat16, "pins": {" *.w ": "s0, r"}, "outputs": "loss"}
    clean = {"strategy": "tp+zero3", "precision": "bf16", "pins": {"*.w": "S0,R"}, "outputs": ["loss"]}
    assert parse_options(untidy) == parse_options(clean)
    assert parse_options({"cluster": "H100:8X8"}).cluster == autopar.Cluster.preset("h100", (8, 8))
    assert parse_options({"recompute": "auto", "memory": None, "pins": None}) == Options()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stratgy": "ddp"}, "Did you mean 'strategy'"),
        ({"strategy": "zero-3"}, "Did you mean 'zero3'"),
        ({"batch": "locl"}, "Did you mean 'local'"),
        ({"precision": "bf61"}, "Did you mean 'bf16'"),
        ({"precision": "fp32"}, "Did you mean None"),
        ({"strategy": "FSDP"}, "Did you mean 'zero3'"),
        ({"dtype": torch.bfloat16}, "Did you mean 'precision'"),
        ({"backend": 3}, "'eager', 'inductor'"),
        ({"memory": "lots"}, "40GiB"),
        ({"memory": -1}, "positive"),
        ({"memory": float("nan")}, "positive"),
        ({"memory": True}, "positive"),
        ({"accumulation": 0}, "from 1"),
        ({"accumulation": 1.5}, "whole"),
        ({"optimizer_states": float("inf")}, "from 0"),
        ({"shard_param_frac": 1.5}, "0 to 1"),
        ({"bucket_mb": 0}, "positive"),
        ({"time_limit": "soon"}, "seconds"),
        ({"recompute": "yes"}, "True or False"),
        ({"reduce_dtype": torch.int32}, "fp32"),
        ({"outputs": []}, "loss"),
        ({"pins": ["S0,R"]}, "patterns"),
        ({"pins": {"w": "S0,X"}}, "Cannot read"),
        ({"batch_dims": {"x": 1}}, 'batch="local"'),
        ({"batch": "local", "batch_dims": {"x": "1"}}, "dimension"),
        ({"master_weights": False}, "precision"),
        ({"plan": 3}, "Plan"),
        ({"cluster": 8}, "Cluster"),
    ],
)
def test_a_bad_option_says_what_is_allowed(options, words):
    with pytest.raises(autopar.OptionError, match=words):
        parse_options(options)
