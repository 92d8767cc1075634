// Keeps sums from a vendor's product after a bad index. Each block notes what it did, since another stream may
// raise or clear the fault at any time.

KERNEL(256) put_away(float* sums, float* shelter, i64 count, FaultSite fault) {
    await_earlier_kernels();
    const bool is_faulted = __syncthreads_or(fault.raised());
    if (threadIdx.x == 0) shelter[count + blockIdx.x] = is_faulted;
    if (is_faulted)
        for (i64 at = thread_index(); at < count; at += gridDim.x * blockDim.x) shelter[at] = sums[at];
}

KERNEL(256) put_back(float* sums, float* shelter, i64 count, FaultSite) {
    await_earlier_kernels();
    if (shelter[count + blockIdx.x] != 0)
        for (i64 at = thread_index(); at < count; at += gridDim.x * blockDim.x) sums[at] = shelter[at];
}
