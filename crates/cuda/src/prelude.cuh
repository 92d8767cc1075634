// Types, conversions and small helpers for all device code. No toolkit header is needed.

using f32 = float;
using i16 = short;
using i32 = int;
using i64 = long long;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LOWEST = -3.4028234663852886e38f;

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }

// The two 16-bit values in a word, low half first.
template <class T> DEVICE float2 widen_pair(u32 word) {
    if constexpr (SAME<T, bf16>) {
        return make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u));
    } else {
        float2 pair;
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
            : "=f"(pair.x), "=f"(pair.y) : "r"(word));
        return pair;
    }
}

template <class T> DEVICE u32 narrow_pair(float low, float high) {
    u32 word;
    if constexpr (SAME<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}

template <class T> constexpr bool IS_HALF = SAME<T, bf16> || SAME<T, f16>;

template <class T> DEVICE float widen(T value) {
    if constexpr (IS_HALF<T>) return widen_pair<T>(value.bits).x;
    else return value;
}

template <class T> DEVICE T narrow(float value) {
    if constexpr (IS_HALF<T>) return T{u16(narrow_pair<T>(value, 0.f))};
    else return value;
}

template <class T> DEVICE float rounded(float value) { return widen(narrow<T>(value)); }

// One special-function instruction, good to two units in the last place.
DEVICE float exp2_fast(float power) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(power));
    return value;
}

DEVICE float exp_fast(float power) { return exp2_fast(power * LOG2_E); }

DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + exp_fast(-x)); }

// Divides `index` by `len` and returns the remainder. A 64-bit division costs five times as much.
DEVICE i64 split_off(i64& index, i64 len) {
    const i64 quotient = (index | len) >> 32 ? index / len : u32(index) / u32(len);
    const i64 remainder = index - quotient * len;
    index = quotient;
    return remainder;
}

// As `split_off`, in a fifth of the instructions, for an `index` below 2³¹.
struct alignas(8) Divisor {
    u32 value, multiplier, shift;
    DEVICE u32 split_off(u32& index) const {
        const u32 whole = index;
        index = (__umulhi(whole, multiplier) + whole) >> shift;
        return whole - index * value;
    }
};

DEVICE i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A kernel whose `Grid` is early calls this before it touches global memory.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Dense rows at a constant distance.
template <class T> struct Rows {
    T* first;
    i64 pitch;
    DEVICE T* operator[](i64 row) const { return first + row * pitch; }
};

// [batch, head, token, feature] with dense features.
template <class T> struct Heads {
    T* first;
    i64 batch_stride, head_stride, token_stride;
    DEVICE Rows<T> tokens(i64 batch, i64 head) const {
        return {first + batch * batch_stride + head * head_stride, token_stride};
    }
};

// An f32 field of an argument, where the host gives each field a whole word.
struct alignas(8) Number {
    float value;
    DEVICE operator float() const { return value; }
};

// A number that the host gave, or that lies in device memory.
struct Scalar {
    const float* address;
    float value;
    DEVICE float get() const { return address ? *address : value; }
};

// SplitMix64's number `index`, as on the CPU.
DEVICE u64 split_mix(u64 key, u64 index) {
    u64 bits = key + (index + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
    return bits ^ (bits >> 31);
}

// The first bad index since the host last looked.
// `notice` is in the host's memory, so that the host can look without waiting.
struct Fault { u64 site; i64 row, index, limit; volatile u32* notice; };

struct FaultSite {
    Fault* record;
    u64 site;
    DEVICE bool raised() const { return record->site != 0; }
    DEVICE void raise(i64 row, i64 index, i64 limit) const {
        if (atomicCAS(&record->site, 0ull, site) != 0) return;
        record->row = row;
        record->index = index;
        record->limit = limit;
        __threadfence_system();
        *record->notice = 1;
    }
};
