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
