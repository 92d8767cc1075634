// SwiGLU, one pack a thread.

struct Extent { i64 packs, packs_per_row; };

DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + exp_fast(-x)); }

KERNEL(THREADS) swiglu(Extent extent, Rows<const T> gate, Rows<const T> up, Rows<T> out, int rounds_activation) {
    i64 row = thread_index();
    if (row >= extent.packs) return;
    const i64 col = split_off(row, extent.packs_per_row) * PACK;
    Floats<PACK> values = load<PACK>(gate[row] + col), ups = load<PACK>(up[row] + col);
    UNROLL for (int i = 0; i < PACK; i++) values[i] *= sigmoid(values[i]);
    if (rounds_activation) values = rounded<T>(values);
    UNROLL for (int i = 0; i < PACK; i++) values[i] *= ups[i];
    store(out[row] + col, values);
}

KERNEL(THREADS) swiglu_backward(Extent extent, Rows<const T> gate, Rows<const T> up, Rows<const T> upstream,
                                Rows<T> grad_gate, Rows<T> grad_up) {
    i64 row = thread_index();
    if (row >= extent.packs) return;
    const i64 col = split_off(row, extent.packs_per_row) * PACK;
    const Floats<PACK> x = load<PACK>(gate[row] + col), ups = load<PACK>(up[row] + col),
                       dy = load<PACK>(upstream[row] + col);
    Floats<PACK> to_gate, to_up;
    UNROLL for (int i = 0; i < PACK; i++) {
        const float open = sigmoid(x[i]);
        to_gate[i] = dy[i] * (open * (1.f + x[i] * (1.f - open))) * ups[i];
        to_up[i] = dy[i] * (x[i] * open);
    }
    if (grad_gate.first) store(grad_gate[row] + col, to_gate);
    if (grad_up.first) store(grad_up[row] + col, to_up);
}
