"""A signal that arrives while forward is traced."""

import signal
import time

import torch
from torch import nn

import autopar
from tests.runtime.tools import ranks


@ranks(1)
def test_its_handler_is_no_part_of_forward():
    received = []

    def handle(number, frame):
        received.append(time.time())

    model = autopar.compile(nn.Sequential(*(nn.Linear(2, 2) for _ in range(20))), autopar.init_mesh())
    earlier = signal.signal(signal.SIGPROF, handle)
    signal.setitimer(signal.ITIMER_PROF, 0.005, 0.005)
    try:
        model(torch.ones(2, 2))
        assert signal.getsignal(signal.SIGPROF) is handle
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
    count = len(received)
    model(torch.ones(2, 2))
    assert 0 < count == len(received) and len(model.plans) == 1 and len(model.graphs) == 2
