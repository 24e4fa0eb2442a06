# The engine's own objects, with the host's emulation in place of a CUDA device.
burnish_test(engine_cuda_tests burnish_layers burnish_ops burnish_core ${cuda_on_host})
