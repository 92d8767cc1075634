// Hopper's barriers in shared memory, which count bytes as well as arrivals, and reach across a cluster.

// The same place in the shared memory of another block of the cluster.
DEVICE u32 in_block(int block, const void* address) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(address)), "r"(block));
    return remote;
}

struct Barrier {
    u64 state;

    DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    }

    // Arrives, and keeps the phase open until `bytes` have come.
    DEVICE void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    DEVICE void expect_in(int block, int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(in_block(block, this)),
                     "r"(bytes)
                     : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    DEVICE void arrive_in(int block) {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(block, this)) : "memory");
    }

    // Writes 16 bytes in a block's shared memory, and counts them on this barrier there.
    DEVICE void send(int block, void* to, uint4 word) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                in_block(block, to)),
            "r"(in_block(block, this)), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
            : "memory");
    }

    // Until the phase with this parity has ended. On a new barrier, parity 1 counts as ended.
    DEVICE void wait(int parity) {
        for (u32 has_ended = 0; !has_ended;)
            asm volatile(
                "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
                : "=r"(has_ended)
                : "r"(shared_address(this)), "r"(parity)
                : "memory");
    }
};

// Every thread calls the first once the block's barriers are set up, and the second before it uses any.
DEVICE void announce_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

DEVICE void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
