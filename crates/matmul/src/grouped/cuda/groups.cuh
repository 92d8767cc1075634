// Checks the groups, and numbers the tiles of the result. A tile is TILE_ROWS × TILE_COLS.

enum { ROWS, ROWS_TRANSPOSED, DEPTH };

// Tiles are numbered down bands of this many, so that those that run together share their operands in the cache.
constexpr int BAND = 2048 / TILE_ROWS;

// A tile, and the rows of the left operand that its group has. Past the last tile, `group` is negative.
struct alignas(16) Job { int group, tile, begin, end; };

struct Problem {
    // A ticket counter; then, for each group and for the rows left over, its first row and its first tile.
    // Null for groups of one size, which cover all rows.
    int* index;
    T* out;
    // The left operand is `rows` × `width`. The result has `cols` columns.
    i64 groups, rows, width, cols;

    DEVICE int& first_row(int group) const { return index[1 + 2 * group]; }
    DEVICE int& first_tile(int group) const { return index[2 + 2 * group]; }
    DEVICE int across() const { return (int(cols) + TILE_COLS - 1) / TILE_COLS; }
    DEVICE int down(int group_rows) const { return ((FORM == DEPTH ? int(width) : group_rows) + TILE_ROWS - 1) / TILE_ROWS; }

    DEVICE Job job(int tile) const {
        if (!index) {
            const int size = (int(rows) + 32 * int(groups) - 1) / (32 * int(groups)) * 32, each = down(size) * across();
            const int group = tile / each;
            return {group < groups ? group : -1, tile % each, min(group * size, int(rows)), min((group + 1) * size, int(rows))};
        }
        if (tile >= first_tile(groups + (FORM != DEPTH))) return {-1};
        int group = 0;
        if constexpr (FORM == DEPTH) group = tile / (down(0) * across());
        else for (int step = 1 << (31 - __clz(groups)); step > 0; step /= 2)
            if (group + step <= groups && first_tile(group + step) <= tile) group += step;
        return {group, tile - first_tile(group), first_row(group), first_row(group + 1)};
    }

    // The tile's first row and column, within its group's part of the result.
    DEVICE int2 corner(const Job& job) const {
        const int band = job.tile / (BAND * across()), within = job.tile % (BAND * across());
        const int height = min(BAND, down(job.end - job.begin) - band * BAND);
        return {(band * BAND + within % height) * TILE_ROWS, within / height * TILE_COLS};
    }

    DEVICE int out_rows(const Job& job) const { return FORM == DEPTH ? width : job.end - job.begin; }
    DEVICE int depth(const Job& job) const { return FORM == DEPTH ? job.end - job.begin : job.group < groups ? width : 0; }

    // Two neighbours from an even `col`, if they are in the group's part of the result.
    DEVICE void store_pair(const Job& job, int row, int col, float first, float second) const {
        if (row >= out_rows(job) || col >= cols) return;
        T* to = out + ((FORM == DEPTH ? job.group * width : job.begin) + row) * cols + col;
        if (cols % 2 == 0) return store(to, Floats<2>{first, second});
        to[0] = narrow<T>(first);
        if (col + 1 < cols) to[1] = narrow<T>(second);
    }
};

DEVICE i64 running_sum(i64 value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const i64 earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % 32 >= distance) value += earlier;
    }
    return value;
}

// One block, whose warps all do the same. After a bad group there are no tiles, and the result is NaN.
KERNEL(256) index_groups(Problem problem, const Index* given, int are_offsets, i64 results, FaultSite fault) {
    await_earlier_kernels();
    const int lane = threadIdx.x % 32, groups = problem.groups;
    i64 rows = 0, tiles = 0;
    for (int group = lane; group - lane <= groups; group += 32) {
        // Clamped, so that sums cannot overflow. What was out of range stays so.
        const auto read = [&](int at) { return min(max(i64(given[at]), -1ll << 40), 1ll << 40); };
        const i64 size = group >= groups ? 0 : read(group) - (are_offsets && group > 0 ? read(group - 1) : 0);
        const i64 end = rows + running_sum(size), room = problem.rows - (end - size);
        if (const u32 bad = __ballot_sync(ALL_LANES, size < 0 || size > room)) {
            if (threadIdx.x == __ffs(bad) - 1) fault.raise(group, size, room);
            if (threadIdx.x < 2) problem.first_tile(groups + threadIdx.x) = 0;
            for (i64 at = threadIdx.x; at < results; at += blockDim.x) problem.out[at] = narrow<T>(not_a_number());
            return;
        }
        const i64 own_rows = group == groups ? room : size;
        const i64 own_tiles = group > groups ? 0 : problem.down(own_rows) * problem.across();
        const i64 tiles_end = tiles + running_sum(own_tiles);
        if (threadIdx.x < 32 && group <= groups)
            problem.first_row(group + 1) = end - size + own_rows, problem.first_tile(group + 1) = tiles_end;
        rows = __shfl_sync(ALL_LANES, end, 31), tiles = __shfl_sync(ALL_LANES, tiles_end, 31);
    }
    if (threadIdx.x < 3) problem.index[threadIdx.x] = 0;
}
