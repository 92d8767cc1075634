// Gated activations, one pack of the result a thread. PLAIN is `silu(gate) * up` with no other option.

struct Formula {
    Number linear, cubic, gate_multiplier, down_multiplier, limit, up_offset;
};

// An output that is not wanted is null. Interleaved members lie in `gate` and `to_gate`.
struct Matrices {
    i64 packs, packs_per_row;
    Rows<const T> gate, up, upstream;
    Rows<T> to_gate, to_up, out;
};

DEVICE Floats<PACK> step(const Floats<PACK>& values) { return ROUNDS_EACH_STEP ? rounded<T>(values) : values; }

DEVICE Floats<PACK> times(Floats<PACK> values, const Floats<PACK>& factors) {
    UNROLL for (int i = 0; i < PACK; i++) values[i] *= factors[i];
    return values;
}

template <bool BACKWARD> DEVICE void activate(const Matrices& in, const Formula& given) {
    const Formula formula = PLAIN ? Formula{{1.f}, {0.f}, {1.f}, {1.f}} : given;
    await_earlier_kernels();
    // Backward starts from the last rows, which were touched most recently and may still be in the L2 cache.
    i64 row = thread_index();
    if (row >= in.packs) return;
    if (BACKWARD) row = in.packs - 1 - row;
    const i64 col = split_off(row, in.packs_per_row) * PACK;
    Floats<PACK> gate, up, upstream, activation, slope;
    if constexpr (INTERLEAVED) {
        const Floats<2 * PACK> both = load<2 * PACK>(in.gate[row] + 2 * col);
        UNROLL for (int i = 0; i < PACK; i++) gate[i] = both[2 * i], up[i] = both[2 * i + 1];
    } else {
        gate = load<PACK>(in.gate[row] + col), up = load<PACK>(in.up[row] + col);
    }
    if constexpr (BACKWARD) upstream = load<PACK>(in.upstream[row] + col);

    bool stops_gate[PACK], stops_up[PACK];
    UNROLL for (int i = 0; i < PACK; i++) {
        float x = gate[i] * formula.gate_multiplier;
        stops_gate[i] = !PLAIN && x > formula.limit, stops_up[i] = !PLAIN && fabsf(up[i]) > formula.limit;
        if (stops_gate[i]) x = formula.limit;
        if (stops_up[i]) up[i] = copysignf(formula.limit, up[i]);
        if (!PLAIN) up[i] += formula.up_offset;
        // Explicit multiply-adds, so that both kernels round alike.
        const float open = sigmoid(x * (CUBIC ? fmaf(x * x, formula.cubic, formula.linear) : formula.linear));
        const float steepness = CUBIC ? fmaf(x * x, 3.f * formula.cubic, formula.linear) : formula.linear;
        activation[i] = x * open;
        slope[i] = open * (1.f + x * ((1.f - open) * steepness)) * formula.gate_multiplier;
    }
    const Floats<PACK> down = splat<PACK>(formula.down_multiplier);
    if (!BACKWARD || in.out.first) {
        const Floats<PACK> product = times(step(activation), up);
        store(in.out[row] + col, PLAIN ? product : times(step(product), down));
    }
    if constexpr (BACKWARD) {
        if (!PLAIN) upstream = rounded<T>(times(upstream, down));
        Floats<PACK> to_gate = times(times(upstream, slope), up);
        Floats<PACK> to_up = times(upstream, CUBIC ? step(activation) : activation);
        Floats<2 * PACK> both;
        UNROLL for (int i = 0; i < PACK; i++) {
            both[2 * i] = to_gate[i] = stops_gate[i] ? 0.f : to_gate[i];
            both[2 * i + 1] = to_up[i] = stops_up[i] ? 0.f : to_up[i];
        }
        if (in.to_gate.first) {
            if constexpr (INTERLEAVED) store(in.to_gate[row] + 2 * col, both);
            else store(in.to_gate[row] + col, to_gate);
        }
        if (in.to_up.first) store(in.to_up[row] + col, to_up);
    }
}

KERNEL(THREADS) swiglu(Matrices matrices, Formula formula) { activate<false>(matrices, formula); }

KERNEL(THREADS) swiglu_backward(Matrices matrices, Formula formula) { activate<true>(matrices, formula); }
