from support.stubs import assert_stub_describes

from torchnnx._kernels import binaries, interface


def test_the_cuda_stub_lists_what_the_binary_exports(pytestconfig):
    if pytestconfig.getoption("--backend") == "emulated":
        binary = binaries.load("_emulated", pytestconfig.getoption("--emulator"))
    else:
        binary = binaries.load("_cuda")
    assert_stub_describes(interface.CudaKernels, binary)
