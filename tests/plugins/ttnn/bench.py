"""The shadow, used with no plugin."""

import numpy as np


class Bench:
    """One open chip, and short ways to the calls that tests of the shadow make."""

    def __init__(self, ttnn):
        self.ttnn, self.device = ttnn, ttnn.open_device(device_id=0, trace_region_size=1 << 20)

    def host(self, data, dtype="bfloat16"):
        data, ttnn = np.array(data), self.ttnn
        if data.dtype.kind == "f":
            return ttnn.Tensor(data.astype(np.float32), getattr(ttnn, dtype), layout=ttnn.TILE_LAYOUT)
        data = data if data.dtype == np.uint32 else data.astype(np.int32)
        return ttnn.Tensor(data, getattr(ttnn, data.dtype.name), layout=ttnn.ROW_MAJOR_LAYOUT)

    def put(self, data, dtype="bfloat16"):
        host = self.host(data, dtype)
        tensor = self.ttnn.allocate_tensor_on_device(host.shape, host.dtype, host.layout, self.device)
        self.ttnn.copy_host_to_device_tensor(host, tensor)
        return tensor

    def get(self, tensor):
        ttnn = self.ttnn
        return ttnn.to_layout(ttnn.to_dtype(ttnn.from_device(tensor), ttnn.float32), ttnn.ROW_MAJOR_LAYOUT).to_numpy()

    def capture(self, step):
        trace = self.ttnn.begin_trace_capture(self.device, cq_id=0)
        try:
            step()
        finally:
            self.ttnn.end_trace_capture(self.device, trace, cq_id=0)
        return trace

    def replay(self, trace):
        self.ttnn.execute_trace(self.device, trace, cq_id=0, blocking=False)

    def doubling(self):
        """A tensor of twos, and a trace that doubles it."""
        x = self.put(np.ones((32, 32)))

        def step():
            self.ttnn.copy(self.ttnn.add(x, x), x)

        step()
        return x, self.capture(step)

    def chunks_of(self, size, cores=16):
        return self.ttnn.SDPAProgramConfig(
            compute_with_storage_grid_size=self.ttnn.CoreCoord(8, 8), q_chunk_size=size, k_chunk_size=size,
            exp_approx_mode=False, max_cores_per_head_batch=cores,
        )  # fmt: skip

    def arithmetic(self, fidelity, *, float32_sums=False, sums_in_l1=False, approximates=False):
        return self.ttnn.init_device_compute_kernel_config(
            self.device.arch(), math_fidelity=getattr(self.ttnn.MathFidelity, fidelity), math_approx_mode=approximates,
            fp32_dest_acc_en=float32_sums, packer_l1_acc=sums_in_l1,
        )  # fmt: skip

    def attend(self, cache, table, start, chunk=32, **options):
        queries, keys, values = map(self.put, (np.ones((1, 1, 64, 64)), cache, cache))
        attended = self.ttnn.transformer.chunked_scaled_dot_product_attention(
            queries, keys, values, self.put([table]), chunk_start_idx_tensor=self.put([start]), scale=1.0,
            program_config=self.chunks_of(chunk), **options,
        )  # fmt: skip
        return self.get(attended)[0, 0]
