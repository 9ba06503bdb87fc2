import json
import os
import pickle
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from autopar import Cluster, OptionError, PlanError
from autopar.job.hardware import calibrate
from autopar.job.hardware.presets import PRESETS
from tests.ranks import on_ranks

FIXTURE = Path(__file__).with_name("cluster_v1.json")
GB = 10**9


@pytest.mark.parametrize("name", PRESETS)
def test_presets_survive_files_and_pickling(name, tmp_path):
    cluster = Cluster.preset(name.upper(), (2, 1, 4))
    cluster.save(tmp_path / "a folder" / "my cluster.json")
    assert Cluster.load(tmp_path / "a folder" / "my cluster.json") == cluster == pickle.loads(pickle.dumps(cluster))
    assert hash(cluster) == hash(Cluster.preset(name, [2, 1, 4]))
    assert max(map(len, str(cluster).splitlines())) <= 80


def test_version_1_opens_also_as_an_editor_leaves_it(tmp_path):
    cluster = Cluster.load(FIXTURE)
    assert (cluster.name, cluster.shape, cluster.device_type) == ("h100", (2, 8), "cuda")
    assert cluster.collective_time("all_gather", 0, GB) == pytest.approx(0.01179, rel=1e-3)
    (tmp_path / "typed.json").write_bytes(b"\xef\xbb\xbf" + FIXTURE.read_bytes().replace(b"\n", b"\r\n"))
    assert Cluster.parse(str(tmp_path / "typed.json")) == [cluster]
    assert Cluster.from_dict(cluster.to_dict() | {"device_type": "CUDA ", "shape": [2.0, 8], "version": 1.0}) == cluster


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "version 4.*Upgrade"),
        ({"version": "1"}, "version` must be"),
        ({"format": "autopar-plan"}, "is not a cluster"),
        ({"shape": [2, 0]}, r"shape\[1\]` must be greater than 0"),
        ({"shape": [16]}, "one entry for each"),
        ({"shape": []}, "mesh shape"),
        ({"host_bandwidth": 0}, "host_bandwidth` must be"),
        ({"host_bandwidth": float("nan")}, "host_bandwidth` must be"),
        ({"device_type": "cpu."}, "device_type` must be"),
        ({"memory": 1.5}, "memory` must be"),
        ({"overlap": 2}, "overlap` must be less than or equal to 1"),
        ({"overlaps": 0.5}, "overlaps` is no key"),
        ({"digests": [1, 2]}, r"digests\[0\]` must be"),
        (b'{"overlap": 1, "overlap": 0}', "overlap` is given twice"),
        ({"kernels": {}}, "kernels.matmul` is missing"),
        (b"", "is empty"),
        (b"\xff\x00\x80", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        pytest.param(b" " * 2**21, "larger than the limit", id="large"),
    ],
)
def test_damaged_files_are_refused_by_name(change, message, tmp_path):
    path = tmp_path / "bad.json"
    content = change if isinstance(change, bytes) else json.dumps(json.loads(FIXTURE.read_text()) | change).encode()
    path.write_bytes(content)
    with pytest.raises(PlanError, match=f"bad.json.*{message}"):
        Cluster.load(path)


def test_text_names_clusters():
    assert Cluster.parse(" H100:8X8\r\n") == Cluster.parse("h100: 8 x 8") == [Cluster.preset("h100", (8, 8))]
    assert [cluster.shape for cluster in Cluster.parse("h100:64")] == [(64,), (8, 8), (16, 4), (32, 2)]
    assert [cluster.shape for cluster in Cluster.parse("a100:2")] == [(2,)]
    for text, message in [("h10:8", "Did you mean 'h100'"), ("h100", "h100:8x8"), ("h100:0", "positive")]:
        with pytest.raises(OptionError, match=message):
            Cluster.parse(text)
    for text in ("h100:2x2x2x2", "h100:99999999"):
        with pytest.raises(OptionError, match="mesh"):
            Cluster.parse(text)
    with pytest.raises(PlanError, match="cannot be read"):
        Cluster.parse("missing.json")


@pytest.mark.parametrize(
    ("typed", "shape"),
    [
        ("1,024", (1024,)),
        ("1_024", (1024,)),
        ("1 024", (1024,)),
        ("2x2,048", (2, 2048)),
        ("8,8", (8, 8)),
        ("(8, 128)", (8, 128)),
    ],
)
def test_counts_may_group_their_digits(typed, shape):
    assert Cluster.parse(f"h100:{typed}")[0].shape == shape


@pytest.mark.parametrize(
    ("typed", "message"), [("8,192", "Write 8192 or 8x192"), ("8 8", "Cannot read"), ("1.024", "Cannot read")]
)
def test_a_doubtful_count_is_refused(typed, message):
    with pytest.raises(OptionError, match=message):
        Cluster.parse(f"h100:{typed}")


def test_a_message_takes_the_link_to_the_neighbour():
    cluster = Cluster.preset("h100", 64).with_shape((2, 2, 2, 2, 4))
    inside, between = cluster.network.inside, cluster.network.between
    for axis, link in enumerate([between, between, between, inside, inside]):
        assert cluster.collective_time("send", axis, GB) == pytest.approx(GB / link.bandwidth, rel=0.01)


def test_links_depend_on_where_an_axis_lies():
    def seconds(shape, axis, kind="all_gather", size_bytes=GB):
        return Cluster.preset("h100", shape).collective_time(kind, axis, size_bytes)

    assert seconds((8, 8), 1) == seconds((8,), 0) < seconds((8, 8), 0) / 5
    assert seconds((2, 4), 0) == seconds((2,), 0)
    assert seconds((1, 8), 0) == 0
    # A flat ring uses all network cards of a host; an all-to-all cannot pool them.
    assert seconds((256,), 0) < 1.5 * seconds((8,), 0)
    assert seconds((256,), 0, "all_to_all") > 5 * seconds((8,), 0, "all_to_all")
    assert seconds((1024,), 0, size_bytes=0) > 3 * seconds((256,), 0, size_bytes=0)
    assert Cluster.preset("h100", 8).with_shape((8, 8)) == Cluster.preset("h100", (8, 8))


def test_thin_matrices_are_less_efficient():
    def tflops(m, k, n):
        flops, moved = 2 * m * k * n, 2 * (m * k + k * n + m * n)
        return flops / Cluster.preset("h200", 8).kernel_time(flops, moved, torch.bfloat16) / 1e12

    assert 989 > tflops(4096, 4096, 14336) > 600 > tflops(128, 4096, 14336) > tflops(128, 128, 128)


def measure_in_turns(folder):
    os.environ["AUTOPAR_CACHE"] = str(folder)
    mesh, runs, real = init_device_mesh("cpu", (1, 2)), [], calibrate._calibrate
    calibrate._calibrate = lambda comm: runs.append(runs[0] if runs else real(comm)) or runs[0]
    random_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        first = Cluster.measure(mesh)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert first.memory > 0 and first.shape == (1, 2) and first.collective_time("all_reduce", 1, 0) > 0
    assert Cluster.from_dict(first.to_dict()) == first

    calibrate._measured.clear()
    assert replace(Cluster.measure(mesh), memory=first.memory, host_memory=first.host_memory) == first
    assert len(runs) == 1
    (path,) = folder.iterdir()
    assert Cluster.load(path).memory == 0
    dist.barrier()
    path.write_text("{")
    dist.barrier()
    Cluster.measure(mesh)
    assert len(runs) == 1
    calibrate._measured.clear()
    Cluster.measure(mesh)
    assert len(runs) == 2
    os.environ["AUTOPAR_CACHE"] = str(path / "not a folder")
    Cluster.measure(mesh, refresh=True)
    assert len(runs) == 3
    return first


def test_measurements_are_equal_on_all_ranks_and_cached(tmp_path):
    first, second = on_ranks(measure_in_turns, 2, tmp_path)
    assert first == second


def test_a_preset_takes_another_network_and_memory():
    usual, slow = Cluster.preset("h100", (4, 8)), Cluster.preset("h100", (4, 8), network_gbps=25, memory="40 GiB")
    assert slow.memory == pytest.approx(40 * 2**30 * 0.92)
    assert slow.collective_time("all_gather", 1, GB) == usual.collective_time("all_gather", 1, GB)
    ratio = slow.collective_time("all_gather", 0, GB) / usual.collective_time("all_gather", 0, GB)
    assert ratio == pytest.approx(16, rel=0.01)
    assert slow.with_shape((8, 8)) == Cluster.preset("h100", (8, 8), 25, 40 * 2**30)
    for wrong in (0, -1, "fast", True, float("nan")):
        with pytest.raises(OptionError, match="network_gbps"):
            Cluster.preset("h100", 16, wrong)


def test_presets_differ_in_their_links():
    def seconds(name, ranks, kind="all_reduce"):
        return Cluster.preset(name, ranks).collective_time(kind, 0, GB)

    assert all(seconds(name, 8) > 10 * seconds("a100-40gb", 8) for name in ("a10g", "l4", "l40s", "rtx4090"))
    assert seconds("gb200", 72, "all_to_all") < seconds("b200", 72, "all_to_all") / 8
    assert Cluster.parse("RTX 4090:2") == Cluster.parse("rtx4090:2") and Cluster.preset("A100-80GB", 2).name == "a100"


@pytest.mark.parametrize(
    ("device", "preset"),
    [
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA L40", None),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA RTX A6000", "a6000"),
    ],
)
def test_a_device_is_matched_by_whole_words(device, preset):
    assert calibrate._named_preset(device) == preset


def test_kernels_pay_for_idle_tiles_unaligned_rows_and_short_attention():
    kernels = Cluster.preset("h100", 1).kernels
    assert (
        1 < kernels.product_waste(8192**2, [8192], torch.bfloat16) < 1.05 < kernels.product_waste(2**22, [], torch.half)
    )
    assert (
        kernels.product_waste(2**30, [50257], torch.bfloat16) > 2 > kernels.product_waste(2**30, [50257], torch.float)
    )
    assert kernels.attention_waste(512) > 1.5 > 1.05 > kernels.attention_waste(16384) > 1


def test_a_file_of_version_2_opens():
    cluster = Cluster.load(FIXTURE.with_name("cluster_v2.json"))
    assert (cluster.shape, cluster.network.between.bandwidth) == ((2, 8), pytest.approx(11.25e9))
    assert cluster.kernels.matmul.float8 > cluster.kernels.matmul.bfloat16 and cluster.host_memory is None


def test_a_file_of_version_3_has_the_host_memory():
    cluster = Cluster.load(FIXTURE.with_name("cluster_v3.json"))
    assert cluster.host_memory == int(0.85 * 128 * 2**30) and Cluster.preset("RTX A6000", 2).name == cluster.name


def edited(document, **factors):
    """With bandwidths scaled: that of a link of the network, or those of ``axis`` 0."""
    for link, factor in factors.items():
        for line in document["axes"][0].values() if link == "axis" else [document["network"][link]]:
            line["bandwidth"] *= factor
    return Cluster.from_dict(document)


def test_every_edit_counts_or_is_refused():
    preset = Cluster.preset("a100", (4, 8))
    measured = replace(preset, axes=tuple(replace(axis, all_reduce=axis.all_gather) for axis in preset.axes))
    for cluster in (preset, measured):
        slower = edited(cluster.to_dict(), between=1 / 4)
        assert slower.axes == (Cluster.preset("a100", (4, 8), 50).axes[0], cluster.axes[1])
        assert edited(cluster.to_dict(), axis=2).axes[0].all_gather.bandwidth == 2 * preset.axes[0].all_gather.bandwidth
        assert Cluster.from_dict(cluster.to_dict() | {"shape": [16, 8]}).axes[0] == preset.with_shape((16, 8)).axes[0]
    with pytest.raises(PlanError, match=r"`network` and `axes\[0\]` disagree") as raised:
        edited(document := preset.to_dict(), between=1 / 4, axis=2)
    remedies = re.findall(r"\[\[.*?\]\]", str(raised.value))
    for remedy, ratio in zip(remedies, (2, 1 / 4), strict=True):
        document["digests"] = json.loads(remedy)
        assert Cluster.from_dict(document).axes[0].all_gather.bandwidth == ratio * preset.axes[0].all_gather.bandwidth
    document["network"]["between"]["gbps"] = 10
    with pytest.raises(PlanError, match=r"`network\.between\.gbps` is no key"):
        Cluster.from_dict(document)


def test_an_edited_link_of_an_old_measured_file_is_pointed_out(caplog):
    preset = Cluster.preset("a100", (4, 8))
    axes = tuple(replace(axis, all_reduce=axis.all_gather) for axis in preset.axes)
    network = preset.network.fitted(axes[0].all_gather, 4, 1).fitted(axes[1].all_gather, 8, 8)
    document = replace(preset, network=network, axes=axes).to_dict()
    del document["digests"]
    assert Cluster.from_dict(document).axes == axes and not caplog.text
    assert edited(document, between=1 / 4).axes == axes
    document["digests"] = json.loads(re.search(r"\[\[.*\]\]", caplog.text)[0])
    slower = Cluster.from_dict(document).axes
    assert slower[0].all_gather.bandwidth == pytest.approx(axes[0].all_gather.bandwidth / 4) and slower[1] == axes[1]


def test_edits_of_files_without_digests():
    def old(cluster):
        return {key: value for key, value in cluster.to_dict().items() if key != "digests"}

    preset = Cluster.preset("a100", (4, 8))
    assert edited(old(preset), between=1 / 4) == Cluster.preset("a100", (4, 8), 50)
    assert edited(old(preset), axis=2).axes[0].all_gather.bandwidth == 2 * preset.axes[0].all_gather.bandwidth
    with pytest.raises(PlanError, match="disagree"):
        edited(json.loads(FIXTURE.with_name("cluster_v2.json").read_text()), between=1 / 4)


def test_an_edit_counts_in_a_file_of_an_earlier_preset():
    preset = Cluster.preset("a100", (4, 8))
    network = replace(preset.network, inside=replace(preset.network.inside, bandwidth=225e9), all_to_all_share=1.0)
    document = replace(preset, network=network, axes=network.axes((4, 8))).to_dict()
    del document["digests"], document["network"]["spread"], document["network"]["all_to_all_share"]
    assert Cluster.from_dict(document).axes == network.axes((4, 8))
    slower = edited(document, between=1 / 4)
    assert slower.axes[0].all_to_all.bandwidth == pytest.approx(network.axis((4, 8), 0).all_to_all.bandwidth / 4)


def test_what_the_presets_know_of_many_devices_and_narrow_heads():
    one, few, many = (Cluster.preset("h100", count).kernel_time(1e13, 0, torch.bfloat16) for count in (1, 8, 1024))
    assert 1.05 < few / one < 1.1 < many / one < 1.2
    cluster = Cluster.preset("h100", (8, 8))
    between, inside = cluster.axes
    assert between.all_to_all.bandwidth < 0.7 * between.all_gather.bandwidth
    assert inside.all_to_all.bandwidth == pytest.approx(inside.all_gather.bandwidth)
    narrow, usual, wide = (cluster.kernels.attention_waste(4096, width) for width in (64, 128, 256))
    assert narrow > 1.1 * usual and usual == wide
