// Rotates q and k in one launch, by itself or as the end of a norm.
//
// A thread holds units of two packs. The first TURNING units of a head hold pairs, and the rest pass through.

enum { ROTATE, NORM_FORWARD, NORM_BACKWARD };

constexpr int TURNING = ROTARY / 2 / PACK, PASSING = ((SIZE - ROTARY) / PACK + 1) / 2;

// Whether both members of a pair lie in one pack, rather than at one place in each of a unit's two.
constexpr bool WITHIN_PACKS = INTERLEAVED && PACK > 1;

DEVICE int unit_of(int i) { return i / 2 * TEAM + threadIdx.x % TEAM; }

DEVICE int column(int, int i) {
    const int unit = unit_of(i), second = i % 2;
    if (unit < TURNING) return INTERLEAVED && !WITHIN_PACKS ? 2 * unit + second : (unit + second * TURNING) * PACK;
    return unit < TURNING + PASSING ? (TURNING + unit + second * PASSING) * PACK : SIZE;
}

struct Head : Row {
    // The packs that share angles, and how many those are.
    static constexpr int SHARING = WITHIN_PACKS ? 1 : 2, ANGLES = PACK * SHARING / 2;
    Pack<Table, ANGLES> cos[PACKS / SHARING], sin[PACKS / SHARING];
    float direction;

    DEVICE void finish(Share<T>& head) const {
        UNROLL for (int i = 0; i < PACKS; i += SHARING) {
            if (unit_of(i) >= TURNING) continue;
            Floats<PACK> packs[2] = {head[i], head[i + SHARING - 1]};
            const Floats<ANGLES> cosines = cos[i / SHARING].widened(), sines = sin[i / SHARING].widened();
            UNROLL for (int j = 0; j < ANGLES; j++) {
                float &first = packs[0][WITHIN_PACKS ? 2 * j : j], &second = packs[SHARING - 1][WITHIN_PACKS ? 2 * j + 1 : j];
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
    Heads<T> out;
    Heads<const Table> cos, sin;
    i64 outer, inner, blocks;
    float* partial;
    Number direction;

    // Loads the angles at once, so that they arrive with the head.
    DEVICE Head row(i64 index) const {
        index = min(index, scaling.rows - 1);
        const i64 near = split_off(index, inner), far = split_off(index, outer);
        const auto at = [&](const auto& heads) { return heads.tokens(index, far)[near]; };
        Head head = {{at(input), nullptr, at(upstream), {at(out), nullptr}}, {}, {}, direction};
        UNROLL for (int i = 0; i < PACKS; i += head.SHARING) {
            if (unit_of(i) >= TURNING) continue;
            const int pair = WITHIN_PACKS ? column(0, i) / 2 : unit_of(i) * PACK;
            head.cos[i / head.SHARING].load(at(cos) + pair);
            head.sin[i / head.SHARING].load(at(sin) + pair);
        }
        return head;
    }
};

DEVICE void run(const Turn& turn, i64 block) {
    if constexpr (STAGE == ROTATE) {
        const i64 index = block * TEAMS + threadIdx.x / TEAM;
        if (index >= turn.scaling.rows) return;
        const Head head = turn.row(index);
        Share<T> values;
        values.load(head.x, 0, SIZE);
        head.finish(values);
        values.store(head.outputs[0], 0, SIZE);
    } else if constexpr (STAGE == NORM_FORWARD) {
        normalise(turn, block);
    } else {
        differentiate(turn, block, turn.blocks, {turn.partial, nullptr});
    }
}

KERNEL(THREADS, MIN_BLOCKS) rope(const __grid_constant__ Turn first, const __grid_constant__ Turn second) {
    await_earlier_kernels();
    if (blockIdx.x < first.blocks) run(first, blockIdx.x);
    else run(second, blockIdx.x - first.blocks);
}
