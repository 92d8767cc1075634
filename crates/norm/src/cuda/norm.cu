// Norms over the rows of matrices.

DEVICE int column(int sweep, int i) {
    return sweep + ((i * CLUSTER + blockIdx.x % CLUSTER) * TEAM + threadIdx.x % TEAM) * PACK;
}

// A null matrix has a pitch of 0, so its rows are null too.
struct Matrices {
    Scaling scaling;
    Rows<const T> x, side, upstream;
    Rows<T> outputs[2];

    DEVICE Row row(i64 index) const {
        return {x[index], side[index], upstream[index], {outputs[0][index], outputs[1][index]}};
    }
};

KERNEL(THREADS) norm_forward(const __grid_constant__ Matrices job) {
    await_earlier_kernels();
    normalise(job, blockIdx.x / CLUSTER);
}

KERNEL(THREADS, MIN_BLOCKS) norm_backward(const __grid_constant__ Matrices job, float* of_weight, float* of_bias) {
    await_earlier_kernels();
    differentiate(job, blockIdx.x / CLUSTER, gridDim.x / CLUSTER, {of_weight, of_bias});
}
