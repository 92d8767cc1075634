// out = FORMULA(a, b) over any strides. `out` may be `a` or `b`.

enum { CONSTANT, COPY, SCALE, EXP, ADD, MUL };
enum { ALWAYS, UNLESS_FAULTED, IF_FAULTED, UNLESS_ONE };

// Innermost first, with the strides of out, a and b.
struct Axes {
    struct { i64 len, strides[3]; } at[8];
};

template <int N, class T> DEVICE Floats<N> operand(const T* from, i64 step) {
    return N > 1 && step == 0 ? splat<N>(widen(*from)) : load<N>(from);
}

template <int N, class O, class X, class Y>
DEVICE void apply(O* out, const X* a, const Y* b, const i64 (&steps)[3], float constant) {
    if constexpr (FORMULA == COPY && SAME<O, X> && N == 1) {
        *out = *a;
    } else {
        Floats<N> x = splat<N>(constant), y;
        if constexpr (FORMULA != CONSTANT) x = operand<N>(a, steps[1]);
        if constexpr (FORMULA >= ADD) y = operand<N>(b, steps[2]);
        UNROLL for (int i = 0; i < N; i++) {
            if constexpr (FORMULA == SCALE) x[i] *= constant;
            if constexpr (FORMULA == EXP) x[i] = expf(x[i]);
            if constexpr (FORMULA == ADD) x[i] += y[i];
            if constexpr (FORMULA == MUL) x[i] *= y[i];
        }
        store(out, x);
    }
}

KERNEL(THREADS) map(Out* out, const A* a, const B* b, Axes axes, i64 packs, float constant, int when, FaultSite fault) {
    if (when == UNLESS_ONE ? widen(*b) == 1.f : when != ALWAYS && fault.raised() != (when == IF_FAULTED)) return;
    const auto& steps = axes.at[0].strides;
    const i64 run = axes.at[0].len;
    for (i64 pack = thread_index(); pack < packs; pack += i64(gridDim.x) * THREADS) {
        i64 rest = pack;
        const i64 first = (RANK == 1 ? rest : split_off(rest, (run + PACK - 1) / PACK)) * PACK;
        i64 at[3] = {first * steps[0], first * steps[1], first * steps[2]};
        UNROLL for (int axis = 1; axis < RANK; axis++) {
            const i64 position = axis == RANK - 1 ? rest : split_off(rest, axes.at[axis].len);
            UNROLL for (int i = 0; i < 3; i++) at[i] += position * axes.at[axis].strides[i];
        }
        if (first + PACK <= run) {
            apply<PACK>(out + at[0], a + at[1], b + at[2], steps, constant);
        } else {
            for (int i = 0; i < run - first; i++)
                apply<1>(out + at[0] + i, a + at[1] + i * steps[1], b + at[2] + i * steps[2], steps, constant);
        }
    }
}
