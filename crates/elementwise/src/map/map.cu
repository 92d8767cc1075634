// out = FORMULA(a, b) over any strides. `out` may be `a` or `b`.

enum {
    CONSTANT, COPY, SCALE, EXP, LOG, TANH, SIGMOID, LOG_SIGMOID, CLAMP, ADD, MUL, SUB, DIV, MINIMUM, MINIMUM_SLOPE,
    TANH_BACKWARD, SIGMOID_BACKWARD, LOG_SIGMOID_BACKWARD, CLAMP_BACKWARD
};
enum { ALWAYS, UNLESS_FAULTED, IF_FAULTED, UNLESS_ONE };

// Innermost first, with the strides of out, a and b.
struct Axes {
    struct { i64 len, strides[3]; } at[8];
    i64 rank;

    // Adds the offsets of the position numbered `rest` on the axes from FIRST on.
    template <int FIRST> DEVICE void advance(i64 (&offsets)[3], i64 rest) const {
        UNROLL for (int axis = FIRST; axis < 8; axis++) {
            if (axis >= rank) break;
            const i64 position = axis == rank - 1 ? rest : split_off(rest, at[axis].len);
            UNROLL for (int i = 0; i < 3; i++) offsets[i] += position * at[axis].strides[i];
        }
    }
};

struct Packs {
    i64 count, per_run;
};

template <int N, class T> DEVICE Floats<N> operand(const T* from, i64 step) {
    if (N == 1 || step == 1 && u64(from) % (N * sizeof(T) < 16 ? N * sizeof(T) : 16) == 0) return load<N>(from);
    if (step == 0) return splat<N>(widen(*from));
    Floats<N> values;
    UNROLL for (int i = 0; i < N; i++) values[i] = widen(from[i * step]);
    return values;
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
map(Out* out, const A* a, const B* b, Axes axes, Packs packs, float first_constant, float second_constant, int when,
    FaultSite fault) {
    await_earlier_kernels();
    if (when == UNLESS_ONE ? widen(*b) == 1.f : when != ALWAYS && fault.raised() != (when == IF_FAULTED)) return;
    const float2 constants = {first_constant, second_constant};
    const auto& steps = axes.at[0].strides;
    const i64 run = axes.at[0].len;
    for (i64 pack = thread_index(); pack < packs.count; pack += i64(gridDim.x) * THREADS) {
        i64 rest = pack, at[3] = {};
        i64 first = (axes.rank == 1 ? rest : split_off(rest, packs.per_run)) * PACK;
        axes.advance<1>(at, rest);
        if (steps[0] == 1) first -= u64(out + at[0]) / sizeof(Out) % PACK;
        if (steps[0] == 1 && first >= 0 && first + PACK <= run) {
            apply<PACK>(out + at[0] + first, a + at[1] + first * steps[1], b + at[2] + first * steps[2], steps, constants);
            continue;
        }
        _Pragma("unroll 1") for (i64 i = max(first, 0ll); i < min(first + PACK, run); i++)
            apply<1>(out + at[0] + i * steps[0], a + at[1] + i * steps[1], b + at[2] + i * steps[2], steps, constants);
    }
}

// A copy in which `out` is dense along the first axis and `a` along the second. A block takes one tile, so that both
// are touched in whole lines.
KERNEL(THREADS) transpose(Out* out, const Out* a, Axes axes) {
    if constexpr (FORMULA == COPY && SAME<Out, A>) {
        // Rows an odd number of banks apart.
        __shared__ Out tile[TILE][TILE + (sizeof(Out) == 2 ? 2 : 1)];
        const auto &cols = axes.at[0], &rows = axes.at[1];
        i64 rest = blockIdx.x, at[3] = {};
        const i64 col = split_off(rest, (cols.len + TILE - 1) / TILE) * TILE;
        const i64 row = split_off(rest, (rows.len + TILE - 1) / TILE) * TILE;
        axes.advance<2>(at, rest);
        out += at[0] + row * rows.strides[0] + col, a += at[1] + col * cols.strides[1] + row;
        const int width = min(cols.len - col, i64(TILE)), height = min(rows.len - row, i64(TILE));
        const int along = threadIdx.x % TILE, across = threadIdx.x / TILE;
        await_earlier_kernels();
        UNROLL for (int i = 0; i < TILE; i += THREADS / TILE)
            if (across + i < width && along < height) tile[across + i][along] = a[(across + i) * cols.strides[1] + along];
        __syncthreads();
        UNROLL for (int i = 0; i < TILE; i += THREADS / TILE)
            if (across + i < height && along < width) out[(across + i) * rows.strides[0] + along] = tile[along][across + i];
    }
}
