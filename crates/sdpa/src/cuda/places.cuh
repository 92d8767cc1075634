// Which tile of which head a job takes, and which scores are in sight from there.

// Sizes fit in 32 bits, but each is passed in a word of its own.
struct alignas(8) Count {
    int value;
    DEVICE operator int() const { return value; }
};

// A packed sequence. The last two count the tokens of those before it in the table.
struct Packed { int first_query, queries, first_key, keys, queries_before, keys_before; };

struct Problem {
    // Sequences are the rows of the batch, unless they are `packed`.
    Count sequences, heads, key_heads, queries, keys, size, value_size;
    // The window, and whether the last query's place is the last key.
    Count before, after, is_bottom_right;
    // Heads go in sections that stream about this many tokens, which stay in the L2 cache. The last section may be
    // larger, so that its long jobs start early enough.
    Count section_tokens, last_section_tokens;
    const Packed* packed;
    Number scale, exponent_scale;

    DEVICE int group() const { return heads / key_heads; }
    // Where a query's statistics are.
    DEVICE i64 query_index(int batch, int head, int query) const { return (i64(batch) * heads + head) * queries + query; }
};

// In a matrix of scores, row r sees column c if r + low <= c <= r + high.
struct alignas(16) Band {
    int rows, cols, low, high;

    DEVICE Band transposed() const { return {cols, rows, -high, -low}; }
    // The part from `row` and `col` on.
    DEVICE Band from(int row, int col) const { return {rows - row, cols - col, low + row - col, high + row - col}; }
    // The columns that any of the first `height` rows sees.
    DEVICE int begin() const { return max(low, 0); }
    DEVICE int end(int height) const { return min(min(height, rows) + high, cols); }
    DEVICE bool sees_any(int height, int width) const { return rows > 0 && begin() < min(end(height), width); }

    // Sets what is out of sight in the first 16 rows to -∞.
    template <int WIDTH> DEVICE void hide(Fragment<WIDTH>& scores) const {
        if (rows >= 16 && low + 15 <= 0 && min(high + 1, cols) >= WIDTH) return;
        int begins[2], counts[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const int row = scores.row(half), first = max(row + low, 0);
            begins[half] = first - scores.col(0);
            counts[half] = row < rows ? max(min(row + high + 1, cols) - first, 0) : 0;
        }
        UNROLL for (int i = 0; i < scores.COUNT; i++)
            if (u32(i / 4 * 8 + i % 2 - begins[scores.half(i)]) >= u32(counts[scores.half(i)])) scores[i] = -infinity();
    }
};

// A tile of `height` queries, or of keys. Within a section, the tiles that causality makes longest come first.
//
// A packed sequence gets one tile more than fit in it, counted so that its first needs no table of its own.
// A tile that is left over has no rows.
template <bool BY_KEYS> struct Place {
    int batch, head;
    // The tile's, within its sequence.
    int first_row;
    // From the tile's first row on, with queries as columns if the rows are keys.
    Band band;
    Packed sequence;
    int ordinal = 0;

    DEVICE Place(const Problem& problem, int height, u32 ticket) {
        const u32 heads = BY_KEYS ? problem.key_heads : problem.heads;
        u32 units = heads * problem.sequences, tiles = ((BY_KEYS ? problem.keys : problem.queries) + height - 1) / height;
        sequence = {0, problem.queries, 0, problem.keys};
        if (problem.packed) {
            const auto before = [&](const Packed& it) { return BY_KEYS ? it.keys_before : it.queries_before; };
            for (int end = problem.sequences; end - ordinal > 1;) {
                const int middle = (ordinal + end) / 2;
                if (before(problem.packed[middle]) / height + middle <= ticket / heads) ordinal = middle;
                else end = middle;
            }
            sequence = problem.packed[ordinal];
            const int first = before(sequence), last = first + (BY_KEYS ? sequence.keys : sequence.queries);
            units = heads, tiles = last / height - first / height + 1, ticket -= (first / height + ordinal) * heads;
        }
        // Counted from the end, so that a short section comes first.
        const u32 streamed = max(BY_KEYS ? sequence.queries : sequence.keys, 1);
        u32 back = units * tiles - 1 - ticket, later = 0, count = min(max(problem.last_section_tokens / streamed, 1), units);
        if (back >= count * tiles) {
            const u32 section = min(max(problem.section_tokens / streamed, 1), units);
            back -= count * tiles;
            later = count + back / (section * tiles) * section;
            back %= section * tiles, count = min(section, units - later);
        }
        const u32 unit = units - 1 - later - back % count;
        batch = unit / heads, head = unit % heads;
        first_row = (BY_KEYS ? tiles - 1 - back / count : back / count) * height;

        const int place = problem.is_bottom_right ? sequence.keys - sequence.queries : 0;
        band = {sequence.queries, sequence.keys, max(place - problem.before, -sequence.queries),
                min(place + problem.after, sequence.keys)};
        band = (BY_KEYS ? band.transposed() : band).from(first_row, 0);
    }

    // Numbers the sequence's first tile of `height` queries among those of all sequences.
    DEVICE int first_query_tile(const Problem& problem, int height) const {
        return problem.packed ? sequence.queries_before / height + ordinal : batch * ((problem.queries + height - 1) / height);
    }
};
