// Rotates q and k in one launch. A thread turns one pack of pairs.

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
    const i64 half = angles.packs * PACK, col = split_off(index, angles.packs) * PACK;
    const i64 inner = split_off(index, turn.token_major ? turn.heads : angles.tokens);
    const i64 outer = split_off(index, turn.token_major ? angles.tokens : turn.heads);
    const i64 batch = index, token = turn.token_major ? outer : inner, head = turn.token_major ? inner : outer;
    if (batch >= angles.batch) return;

    const T* from = turn.input.tokens(batch, head)[token] + col;
    const Floats<PACK> first = load<PACK>(from), second = load<PACK>(from + half);
    const Floats<PACK> cos = load<PACK>(angles.cos.tokens(batch, 0)[token] + col);
    const Floats<PACK> sin = load<PACK>(angles.sin.tokens(batch, 0)[token] + col);
    Floats<PACK> new_first, new_second;
    UNROLL for (int i = 0; i < PACK; i++) {
        new_first[i] = first[i] * cos[i] - second[i] * (sin[i] * angles.direction);
        new_second[i] = second[i] * cos[i] + first[i] * (sin[i] * angles.direction);
    }
    T* to = turn.out.tokens(batch, head)[token] + col;
    store(to, new_first);
    store(to + half, new_second);
}

KERNEL(THREADS) rope(Turn q, Turn k, i64 q_blocks, Angles angles) {
    if (blockIdx.x < q_blocks) rotate(q, angles, thread_index());
    else rotate(k, angles, thread_index() - q_blocks * THREADS);
}
