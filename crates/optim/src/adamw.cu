// One AdamW step. Each array is read once and written once.

struct Arrays {
    T* weights;
    G* grad;
    float *mean, *square, *master;
};

struct Beta {
    alignas(8) float kept;
    alignas(8) float taken;
    alignas(8) float logarithm;
    DEVICE float correction(float step) const { return -expm1f(step * logarithm); }
};

struct Factors { float grad, decay, step, root, eps; };

DEVICE bool is_finite(float value) { return fabsf(value) <= 3.402823466e38f; }

template <int N> DEVICE void update(Arrays arrays, i64 at, Beta beta1, Beta beta2, Factors factors) {
    const Floats<N> grads = load<N>(arrays.grad + at);
    Floats<N> weights = load<N>(arrays.weights + at), mean = load<N>(arrays.mean + at),
              square = load<N>(arrays.square + at);
    if (arrays.master) {
        const Floats<N> master = load<N>(arrays.master + at);
        UNROLL for (int i = 0; i < N; i++) weights[i] = rounded<T>(master[i]) == weights[i] ? master[i] : weights[i];
    }
    UNROLL for (int i = 0; i < N; i++) {
        const float grad = grads[i] * factors.grad;
        mean[i] = mean[i] * beta1.kept + grad * beta1.taken;
        square[i] = square[i] * beta2.kept + grad * beta2.taken * grad;
        weights[i] =
            weights[i] * factors.decay - mean[i] * factors.step / (sqrtf(square[i]) * factors.root + factors.eps);
    }
    store(arrays.mean + at, mean);
    store(arrays.square + at, square);
    store(arrays.weights + at, weights);
    if (arrays.master) store(arrays.master + at, weights);
}

KERNEL(THREADS) adamw(Arrays arrays, i64 count, Scalar lr, Scalar grad_scale, Scalar step, Beta beta1, Beta beta2,
                      float eps, float weight_decay, int zero_grad, FaultSite fault) {
    const Factors factors = {grad_scale.get(), 1.f - lr.get() * weight_decay, lr.get() / beta1.correction(step.get()),
                             1.f / sqrtf(beta2.correction(step.get())), eps};
    const bool is_taken = !fault.raised() && is_finite(factors.grad);
    const i64 first = thread_index() * PACK;
    if (first + PACK <= count) {
        if (is_taken) update<PACK>(arrays, first, beta1, beta2, factors);
        if (zero_grad) store(arrays.grad + first, splat<PACK>(0.f));
    } else {
        for (i64 at = first; at < count; at++) {
            if (is_taken) update<1>(arrays, at, beta1, beta2, factors);
            if (zero_grad) store(arrays.grad + at, splat<1>(0.f));
        }
    }
}

// One thread. `out` takes the norm, the gradient's factor, and 1 if the step is to be taken.
KERNEL(THREADS) clip(float* out, const float* squares, Scalar grad_scale, float largest, float eps) {
    const float norm = sqrtf(*squares) * grad_scale.get();
    out[0] = norm;
    out[1] = is_finite(norm) ? grad_scale.get() * fminf(largest / (norm + eps), 1.f) : norm;
    out[2] = is_finite(norm) ? 1.f : 0.f;
}
