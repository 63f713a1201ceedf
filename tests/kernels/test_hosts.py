import pytest

from tests.kernels import guest

NICS = ("vmxnet3,romfile=", "e1000,romfile=", "virtio-net-pci,romfile=")


@pytest.mark.long
@pytest.mark.parametrize("kernel", guest.KERNELS)
def test_ipsec_and_real_drivers(kernel, tmp_path):
    command = "pytest -p no:cacheprovider --tb=short tests/kernels/in_guest.py"
    status, output = guest.run(kernel, command, tmp_path, 1800, devices=NICS)
    assert status == 0, output
