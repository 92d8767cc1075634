// out = FORMULA(a, b) over any strides. `out` may be `a` or `b`.

enum {
    CONSTANT, COPY, SCALE, EXP, LOG, TANH, SIGMOID, LOG_SIGMOID, CLAMP, ADD, MUL, SUB, DIV, MINIMUM, MINIMUM_SLOPE,
    TANH_BACKWARD, SIGMOID_BACKWARD, LOG_SIGMOID_BACKWARD, CLAMP_BACKWARD
};
enum { ALWAYS, UNLESS_FAULTED, IF_FAULTED, UNLESS_ONE };

// Innermost first, with the strides of out, a and b.
struct Axes {
    struct { i64 len, strides[3]; } at[8];
};

template <int N, class T> DEVICE Floats<N> operand(const T* from, i64 step) {
    return N > 1 && step == 0 ? splat<N>(widen(*from)) : load<N>(from);
}

DEVICE float evaluate(float a, float b, float2 constants) {
    const float low = constants.x, high = constants.y;
    // At most 1, so nothing overflows.
    const float decay = expf(fabsf(a) * (FORMULA == TANH_BACKWARD ? -2.f : -1.f)), larger = 1.f / (1.f + decay);
    switch (FORMULA) {
    case CONSTANT: return constants.x;
    case COPY: return a;
    case SCALE: return a * constants.x;
    case EXP: return expf(a);
    case LOG: return logf(a);
    case TANH: return tanhf(a);
    case SIGMOID: return a < 0.f ? decay * larger : larger;
    case LOG_SIGMOID: return fminf(a, 0.f) - log1pf(decay);
    case CLAMP: return a < low ? low : a > high ? high : a;
    case ADD: return a + b;
    case MUL: return a * b;
    case SUB: return a - b;
    case DIV: return a / b;
    case MINIMUM: return a < b || a != a ? a : b;
    case MINIMUM_SLOPE: return a == b ? 0.5f : a > b ? 0.f : 1.f;
    case TANH_BACKWARD: return b * (decay * larger * larger * 4.f);
    case SIGMOID_BACKWARD: return b * (decay * larger * larger);
    case LOG_SIGMOID_BACKWARD: return b * (a < 0.f ? larger : decay * larger);
    default: return a < low || a > high ? 0.f : b;
    }
}

template <int N, class O, class X, class Y>
DEVICE void apply(O* out, const X* a, const Y* b, const i64 (&steps)[3], float2 constants) {
    if constexpr (FORMULA == COPY && SAME<O, X> && N == 1) {
        *out = *a;
    } else {
        Floats<N> x = {}, y = {};
        if constexpr (FORMULA != CONSTANT) x = operand<N>(a, steps[1]);
        if constexpr (FORMULA >= ADD) y = operand<N>(b, steps[2]);
        UNROLL for (int i = 0; i < N; i++) x[i] = evaluate(x[i], y[i], constants);
        store(out, x);
    }
}

KERNEL(THREADS)
map(Out* out, const A* a, const B* b, Axes axes, i64 packs, float first_constant, float second_constant, int when,
    FaultSite fault) {
    await_earlier_kernels();
    if (when == UNLESS_ONE ? widen(*b) == 1.f : when != ALWAYS && fault.raised() != (when == IF_FAULTED)) return;
    const float2 constants = {first_constant, second_constant};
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
            apply<PACK>(out + at[0], a + at[1], b + at[2], steps, constants);
        } else {
            for (int i = 0; i < run - first; i++)
                apply<1>(out + at[0] + i, a + at[1] + i * steps[1], b + at[2] + i * steps[2], steps, constants);
        }
    }
}
