// Rotates q and k in one launch, by itself or as the end of a norm.
//
// A thread holds units of two packs. The first TURNING units of a head hold pairs, and the rest pass through.

enum { ROTATE, NORM_FORWARD, NORM_BACKWARD };

constexpr int TURNING = ROTARY / 2 / PACK, PASSING = ((WIDTH - ROTARY) / PACK + 1) / 2;

// Whether both members of a pair lie in one pack, rather than at one place in each of a unit's two.
constexpr bool WITHIN_PACKS = INTERLEAVED && PACK > 1;

DEVICE int unit_of(int i) { return i / 2 * TEAM + threadIdx.x % TEAM; }

DEVICE int column(int, int i) {
    const int unit = unit_of(i), second = i % 2;
    if (unit < TURNING) return INTERLEAVED && !WITHIN_PACKS ? 2 * unit + second : (unit + second * TURNING) * PACK;
    return unit < TURNING + PASSING ? (TURNING + unit + second * PASSING) * PACK : WIDTH;
}

struct Head : Row {
    // The packs that share angles, and how many those are.
    static constexpr int SHARING = WITHIN_PACKS ? 1 : 2, ANGLES = PACK * SHARING / 2;
    const Table *cos, *sin;
    float direction;

    static DEVICE int first_pair(int i) { return WITHIN_PACKS ? column(0, i) / 2 : unit_of(i) * PACK; }

    DEVICE void finish(Share<T>& head) const {
        UNROLL for (int i = 0; i < PACKS; i += SHARING) {
            if (unit_of(i) >= TURNING) continue;
            Floats<PACK> packs[2] = {head[i], head[i + SHARING - 1]};
            const Floats<ANGLES> cosines = load<ANGLES>(cos + first_pair(i)), sines = load<ANGLES>(sin + first_pair(i));
            UNROLL for (int j = 0; j < ANGLES; j++) {
                float& first = packs[0][WITHIN_PACKS ? 2 * j : j];
                float& second = packs[SHARING - 1][WITHIN_PACKS ? 2 * j + 1 : j];
                const float a = first, b = second, sine = sines[j] * direction;
                first = a * cosines[j] - b * sine;
                second = b * cosines[j] + a * sine;
            }
            UNROLL for (int j = 0; j < SHARING; j++) head.set(i + j, packs[j]);
        }
    }

    DEVICE void begin(Share<T>& upstream) const { finish(upstream); }
};

// As Rust's.
struct Turn {
    Scaling scaling;
    Heads<const T> input, upstream;
    Heads<const Table> cos, sin;
    Heads<T> out;
    Divisor outer, inner;
    i64 blocks;
    float* partial;
    Number direction;

    DEVICE Head row(u32 index) const {
        u32 batch = min(index, u32(scaling.rows - 1));
        const u32 near = inner.split_off(batch), far = outer.split_off(batch);
        const auto at = [&](const auto& heads) { return heads.tokens(batch, far)[near]; };
        return {{at(input), nullptr, at(upstream), {out.first ? at(out) : nullptr, nullptr}}, at(cos), at(sin), direction};
    }
};

DEVICE void run(const Turn& turn, i64 block) {
    if constexpr (STAGE == ROTATE) {
        const i64 index = block * TEAMS + threadIdx.x / TEAM;
        if (index >= turn.scaling.rows) return;
        const Head head = turn.row(index);
        Share<T> values;
        values.load(head.x, 0, WIDTH);
        head.finish(values);
        values.store(head.outputs[0], 0, WIDTH);
    } else if constexpr (STAGE == NORM_FORWARD) {
        normalise(turn, block);
    } else {
        differentiate(turn, block, turn.blocks, {turn.partial, nullptr});
    }
}

// `share` is the first turn's share of the blocks, in units of 2⁻³². The two advance through the tokens together,
// so that the tables come from memory once.
KERNEL(THREADS, MIN_BLOCKS) rope(const __grid_constant__ Turn first, const __grid_constant__ Turn second, u64 share) {
    await_earlier_kernels();
    const u32 earlier = blockIdx.x * share >> 32;
    if ((blockIdx.x + 1) * share >> 32 > earlier) run(first, earlier);
    else run(second, blockIdx.x - earlier);
}
