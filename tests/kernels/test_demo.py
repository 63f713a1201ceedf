import pytest

from tests.kernels import guest


@pytest.mark.long
@pytest.mark.parametrize("kernel", guest.KERNELS)
def test_the_demo_runs(kernel, tmp_path):
    status, output = guest.run(kernel, "uname -r && python examples/demo.py", tmp_path, 1800)
    assert status == 0, output
    assert output.startswith(f"{kernel}.") and "7. The lab is gone" in output
