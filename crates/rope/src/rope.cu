// Rotates q and k in one launch. A thread turns one pack of pairs in HEADS heads, which share their angles.

struct Turn {
    Heads<const T> input;
    Heads<T> out;
    i64 heads, token_major;
};

struct Angles {
    Heads<const Table> cos, sin;
    i64 batch, tokens, packs;
    float direction;
};

DEVICE void rotate(const Turn& turn, const Angles& angles, i64 index) {
    // Neighbouring threads touch neighbouring memory in either layout.
    const i64 groups = (turn.heads + HEADS - 1) / HEADS, half = angles.packs * PACK;
    const i64 col = split_off(index, angles.packs) * PACK;
    const i64 inner = split_off(index, turn.token_major ? groups : angles.tokens);
    const i64 outer = split_off(index, turn.token_major ? angles.tokens : groups);
    const i64 batch = index, token = turn.token_major ? outer : inner, first_head = (turn.token_major ? inner : outer) * HEADS;
    if (batch >= angles.batch) return;

    Pack<T, PACK> held[HEADS][2];
    UNROLL for (int i = 0; i < HEADS; i++) {
        const T* head = turn.input.tokens(batch, min(first_head + i, turn.heads - 1))[token] + col;
        held[i][0].load(head);
        held[i][1].load(head + half);
    }
    const Floats<PACK> cos = load<PACK>(angles.cos.tokens(batch, 0)[token] + col);
    Floats<PACK> sin = load<PACK>(angles.sin.tokens(batch, 0)[token] + col);
    UNROLL for (int j = 0; j < PACK; j++) sin[j] *= angles.direction;
    UNROLL for (int i = 0; i < HEADS; i++) {
        if (first_head + i >= turn.heads) break;
        const Floats<PACK> first = held[i][0].widened(), second = held[i][1].widened();
        Floats<PACK> new_first, new_second;
        UNROLL for (int j = 0; j < PACK; j++) {
            new_first[j] = first[j] * cos[j] - second[j] * sin[j];
            new_second[j] = second[j] * cos[j] + first[j] * sin[j];
        }
        T* head = turn.out.tokens(batch, first_head + i)[token] + col;
        store(head, new_first);
        store(head + half, new_second);
    }
}

KERNEL(THREADS) rope(Turn q, Turn k, i64 q_blocks, Angles angles) {
    if (blockIdx.x < q_blocks) rotate(q, angles, thread_index());
    else rotate(k, angles, thread_index() - q_blocks * THREADS);
}
