import pytest

from expertd.config.values import parse_device
from expertd.hardware.claims import claim_device
from expertd.hardware.gpus import Gpu
from expertd.hardware.topology import Location, arrange, choose_link
from expertd.runtime.errors import ExpertdError

CARDS = {"H100": ((9, 0), 80, 3350, 132), "A100": ((8, 0), 80, 2039, 108), "4090": ((8, 9), 24, 1008, 128)}
CARDS["V100"] = (7, 0), 32, 900, 80


def gpus(*names):
    return [Gpu(f"cuda:{index}", name, f"uuid-{index}", *CARDS[name]) for index, name in enumerate(names)]


def links(layout):
    def location(device):
        return Location("here", "" if device == "cpu" else f"uuid-{device}")

    local = ["local"] * layout.local_workers
    return local + [
        choose_link("auto", location(layout.routers[0]), location(worker)) for worker in layout.workers
    ]


@pytest.mark.parametrize(
    ("cards", "asked", "workers", "devices", "expected"),
    [
        ([], [], None, "cpu cpu cpu", "shm shm"),
        ([], [], 0, "cpu", "local"),
        (["H100"], [], None, "0", "local"),
        (["H100"] * 2, [], None, "0 1", "local nccl"),
        (["H100"] * 8, [], None, "0 1 2 3 4 5 6 7", "local" + " nccl" * 7),
        (["H100"] * 8, [], 1, "0 1", "local nccl"),
        (["4090", "V100", "H100", "A100"], [], None, "2 3 0", "local nccl nccl"),
        (["V100"], [], None, "cpu cpu cpu", "shm shm"),
        (["4090"], [], 2, "0 cpu cpu", "local gloo gloo"),
        (["4090", "H100"], ["0", "cpu", "1"], None, "0 cpu 1", "local gloo nccl"),
        (["H100"], ["cpu"], None, "cpu cpu cpu", "shm shm"),
        (["H100"], ["cpu", "0"], None, "cpu 0", "gloo"),
    ],
)
def test_devices_and_links(cards, asked, workers, devices, expected):
    layout = arrange(gpus(*cards), list(map(parse_device, asked)), workers)
    assert list(layout.devices) == list(map(parse_device, devices.split()))
    assert links(layout) == expected.split()


@pytest.mark.parametrize(
    ("asked", "workers", "message"),
    [
        (
            ["cuda:5"],
            None,
            r"no cuda:5; the devices are cuda:0, cuda:1, cpu \(counted within CUDA_VISIBLE_DEVICES=5,3\)",
        ),
        (["cuda:1"], None, "V100.* too old"),
        (["cuda:0", "cuda:0"], None, "named twice"),
        (["cuda:0", "cpu"], 0, "--workers is 0"),
    ],
)
def test_an_impossible_choice_is_explained(asked, workers, message):
    with pytest.raises(ExpertdError, match=message):
        arrange(gpus("H100", "V100"), asked, workers, visible="5,3")


@pytest.mark.parametrize(
    ("cards", "asked", "routers", "workers"),
    [
        ([], "", "cpu cpu", "cpu cpu"),
        (["H100"], "cpu", "cpu cpu", "cpu cpu"),
        (["H100"], "cpu cpu cuda:0", "cpu cpu", "cuda:0"),
        (["H100"] * 2, "", "cuda:0 cuda:1", ""),
        (["4090", "H100", "A100"], "", "cuda:1 cuda:2", "cuda:0"),
        (["H100"] * 3, "cuda:2 cuda:0 cpu", "cuda:2 cuda:0", "cpu"),
    ],
)
def test_routers_take_the_first_devices(cards, asked, routers, workers):
    assert arrange(gpus(*cards), asked.split(), routers=2) == (tuple(routers.split()), tuple(workers.split()))


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ([], "--routers 2 needs a GPU for each, but this host has only cuda:0"),
        (["cuda:0"], "--devices names only cuda:0"),
        (["cuda:0", "cpu"], "all on GPUs or all on the CPU"),
    ],
)
def test_too_few_gpus_for_the_routers_are_explained(asked, message):
    with pytest.raises(ExpertdError, match=message):
        arrange(gpus("H100", "V100"), asked, routers=2)


def test_links_between_hosts_and_links_that_cannot_be():
    assert choose_link("auto", Location("a"), Location("b")) == "gloo"
    assert choose_link("auto", Location("a", "x"), Location("b", "y")) == "nccl"
    assert choose_link("auto", Location("a", "x"), Location("b", "x")) == "gloo"  # two containers on one card
    for asked, worker in [("shm", Location("b", "y")), ("nccl", Location("a")), ("nccl", Location("a", "x"))]:
        with pytest.raises(ExpertdError, match="--link auto"):
            choose_link(asked, Location("a", "x"), worker)


def test_each_claim_gets_its_own_card_until_none_is_left(tmp_path, caplog):
    cards = [Gpu(f"cuda:{n}", "card", f"uuid{n}", (9, 0), 1, speed, 1) for n, speed in enumerate([1, 3, 2])]
    assert [claim_device(tmp_path, cards) for _ in range(4)] == ["cuda:1", "cuda:2", "cuda:0", "cpu"]
    assert "falls back to the CPU" in caplog.text
