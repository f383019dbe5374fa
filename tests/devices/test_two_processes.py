"""Two processes under `jax.distributed`, on the loopback interface, each with half of the samples."""

import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.devices.calls import CALLS, data


def results(rewards, table, base):
    def loss(rewards, table):
        return (CALLS["maximize"](rewards, table, base) * CALLS["columns"](rewards, table, base)).sum()

    value, (in_rewards, in_table) = jax.value_and_grad(loss, (0, 1))(rewards, table)
    return value, (in_rewards * rewards**2).sum(), (in_table * table).sum()


def worker(address, rank):
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    rows = NamedSharding(jax.make_mesh((2,), ("samples",)), P("samples"))
    args = [jax.make_array_from_process_local_data(rows, np.split(x, 2)[rank]) for x in data()]
    print("result", *(float(x) for x in jax.jit(results)(*args)))


@pytest.mark.slow
def test_two_processes_give_the_single_device_answer(pytestconfig):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.devices.test_two_processes", address]
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": pytestconfig.rootpath}
    workers = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in workers]
    finally:
        for process in workers:
            process.kill()
    expected = jax.jit(results)(*data())
    for output in outputs:
        np.testing.assert_allclose(
            np.array(output.split("result")[1].split()[:3], float), expected, rtol=1e-9
        )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    worker(sys.argv[1], int(sys.argv[2]))
