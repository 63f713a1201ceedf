import pytest

from tests.kernels import guest

NICS = ("vmxnet3,romfile=", "e1000,romfile=", "virtio-net-pci,romfile=")


@pytest.mark.long
@pytest.mark.parametrize("kernel", guest.KERNELS)
def test_ipsec_and_real_drivers(kernel, tmp_path):
    command = "pytest -p no:cacheprovider --tb=short tests/kernels/in_guest.py"
    status, output = guest.run(kernel, command, tmp_path, 1800, devices=NICS)
    assert status == 0, output


@pytest.mark.long
@pytest.mark.parametrize("kernel", guest.KERNELS)
def test_shapers_wait_in_htb_and_fq(kernel, tmp_path):
    command = "modprobe sch_fq && pytest -p no:cacheprovider --tb=short -k 'not quota' "
    status, output = guest.run(kernel, f"{command} tests/flowstream/test_queues.py", tmp_path, 1800)
    assert status == 0, output


@pytest.mark.long
@pytest.mark.parametrize("kernel", guest.KERNELS)
def test_xdp_tunnels_over_virtio_net(kernel, tmp_path):
    hub = [word for each in "ab" for word in ("-netdev", f"hubport,id={each},hubid=0")]
    nics = [f"virtio-net-pci,romfile=,netdev={each}" for each in "ab"]
    command = "pytest -p no:cacheprovider --tb=short tests/kernels/over_virtio.py"
    status, output = guest.run(kernel, command, tmp_path, 1800, devices=nics, options=hub)
    assert status == 0, output


@pytest.mark.long
@pytest.mark.parametrize("kernel", guest.KERNELS)
def test_tunnels_with_the_kernels_own_offloads_and_vlans(kernel, tmp_path):
    chosen = "-k 'program or joined' tests/flowstream/test_tunnels.py"
    command = f"modprobe 8021q && pytest -p no:cacheprovider --tb=short {chosen}"
    status, output = guest.run(kernel, command, tmp_path, 1800)
    assert status == 0, output


@pytest.mark.long
@pytest.mark.parametrize("kernel", guest.KERNELS)
def test_tunnels_in_the_kernels_own_wireguard(kernel, tmp_path):
    chosen = "-k 'not older' tests/flowstream/test_carriers.py"
    command = f"modprobe -a wireguard 8021q && pytest -p no:cacheprovider --tb=short {chosen}"
    status, output = guest.run(kernel, command, tmp_path, 1800)
    assert status == 0, output
