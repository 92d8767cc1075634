// A warp's part of a product, in registers.

extern __shared__ __align__(1024) char shared_memory[];

DEVICE int lane() { return threadIdx.x % 32; }

// 16 rows × WIDTH columns across a warp, in the layout of the matrix units' accumulators. Loops over it go by index,
// since the compiler unrolls a range-for too late to keep a struct that holds it in registers.
template <int WIDTH> struct Fragment {
    static constexpr int COUNT = WIDTH / 2;
    float values[COUNT];

    DEVICE float& operator[](int i) { return values[i]; }
    DEVICE float operator[](int i) const { return values[i]; }
    // A thread holds two rows; `half` says which of them element i is in.
    static DEVICE int half(int i) { return i / 2 % 2; }
    static DEVICE int row(int half) { return lane() / 4 + half * 8; }
    static DEVICE int col(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

    DEVICE void scale(float upper, float lower) {
        UNROLL for (int i = 0; i < COUNT; i++) values[i] = __fmul_rn(values[i], half(i) ? lower : upper);
    }
};

// A fragment rounded to T, which in this order is the matrix units' left operand.
template <int WIDTH> struct Rounded {
    u32 words[WIDTH / 4];

    Rounded() = default;

    DEVICE Rounded(const Fragment<WIDTH>& scores) {
        UNROLL for (int i = 0; i < WIDTH / 4; i++) {
            words[i] = narrow_pair<T>(scores[2 * i], scores[2 * i + 1]);
            // Pins the conversion before the fence of an asynchronous product.
            asm volatile("" : "+r"(words[i]));
        }
    }
};

// The running softmax of a thread's two rows, in powers of two.
struct Softmax {
    float max[2] = {LOWEST, LOWEST}, total[2] = {};
    // What the sums so far must be multiplied by.
    float shrink[2];

    // Turns scores into weights. The exponents are the scores times `scale`, which is positive. Columns from
    // SEEN on are hidden.
    template <int SEEN = COLS> DEVICE void add(Fragment<COLS>& scores, float scale) {
        float top[2] = {scores[0], scores[2]};
        UNROLL for (int i = 0; i < SEEN / 2; i++) top[scores.half(i)] = fmaxf(top[scores.half(i)], scores[i]);
        UNROLL for (int half = 0; half < 2; half++) {
            top[half] = fmaxf(max[half], __fmul_rn(reduce_lanes<4>(top[half], Max()), scale));
            shrink[half] = exp2_fast(max[half] - top[half]);
            max[half] = top[half];
            total[half] *= shrink[half];
        }
        // The maximum was rounded after scaling. A fused product is not, and for huge scores the gap would overflow.
        if (fmaxf(fabsf(max[0]), fabsf(max[1])) > 4096.f) scores.scale(scale, scale), scale = 1.f;
        UNROLL for (int i = 0; i < scores.COUNT; i++) {
            scores[i] = i < SEEN / 2 ? exp2_fast(fmaf(scores[i], scale, -max[scores.half(i)])) : 0.f;
            if (i < SEEN / 2) total[scores.half(i)] += scores[i];
        }
    }

    // Normalises the warp's sums, and writes the log of each of its first `rows` totals: infinity for a query that
    // sees no key. It includes the maximum, unless `maxima` are kept apart.
    template <int WIDTH>
    DEVICE void finish(Fragment<WIDTH>& sums, float boost, int rows, float* log_sums, float* maxima = nullptr) const {
        float factors[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const float sum = reduce_lanes<4>(total[half], Add());
            factors[half] = sum == 0.f ? 0.f : __fdividef(boost, sum);
            if (sums.row(half) >= rows || lane() % 4 != 0) continue;
            log_sums[sums.row(half)] = sum == 0.f ? infinity() : (maxima ? 0.f : max[half]) + log2f(sum);
            if (maxima) maxima[sums.row(half)] = max[half];
        }
        sums.scale(factors[0], factors[1]);
    }
};
