//! The aclnn operators that we call, with their parameters in the vendor's order. One with `=` always has that
//! value. The vendor's first phase checks shapes and dtypes. It does not check indices, which is why those
//! are [`crate::Indices`].

use backfuse_ascend::{
    launch::{Number, SecondPhase},
    raw::{
        Declaration, Function, Library,
        types::{aclError, aclIntArray, aclOpExecutor, aclTensor, aclTensorList},
    },
};
use backfuse_tensor::Result;

use crate::{Queue, arguments::*, usage};

type NoTensor = Null<aclTensor>;
type NoList = Null<aclTensorList>;

const ONE: Number = Number::Integer(1);

/// `cubeMathType`: f32 is not cut to fewer bits.
const KEEP_DTYPE: i8 = 0;

/// `preTokens` and `nextTokens` without a window.
pub const NO_WINDOW: i64 = i32::MAX as i64;

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Simple,
    /// It sums in f32 and rounds once.
    FusedProduct,
    Fused,
}

macro_rules! operators {
    ($($class:ident { $($visibility:vis $name:ident $parameters:tt;)* })*) => {
        $($(operator!($class $visibility $name $parameters);)*)*

        /// Both phases of every operator.
        pub fn declarations() -> Vec<[&'static dyn Declaration; 2]> {
            vec![$($([$name::phases().0, $name::phases().1],)*)*]
        }
    };
}

macro_rules! operator {
    ($class:ident $visibility:vis $name:ident ($($parameter:ident: $kind:ty $(= $fixed:expr)?),*)) => {
        operator!(@ $class $visibility $name [$($parameter: $kind $(= $fixed)?,)*] [] $($parameter: $kind $(= $fixed)?,)*);
    };
    // Sorts out the parameters that the caller gives.
    (@ $class:ident $visibility:vis $name:ident $all:tt $given:tt $parameter:ident: $kind:ty = $fixed:expr, $($rest:tt)*) => {
        operator!(@ $class $visibility $name $all $given $($rest)*);
    };
    (@ $class:ident $visibility:vis $name:ident $all:tt [$($given:tt)*] $parameter:ident: $kind:ty, $($rest:tt)*) => {
        operator!(@ $class $visibility $name $all [$($given)* $parameter: $kind,] $($rest)*);
    };
    (
        @ $class:ident $visibility:vis $name:ident [$($parameter:ident: $kind:ty $(= $fixed:expr)?,)*]
        [$($given:ident: $given_kind:ty,)*]
    ) => {
        #[doc = concat!("`aclnn", stringify!($name), "`.")]
        $visibility struct $name;

        const _: () = {
            type FirstPhase = unsafe extern "C" fn($(<$kind as Kind>::Raw,)* *mut u64, *mut *mut aclOpExecutor) -> aclError;
            const SECOND: &str = concat!("aclnn", stringify!($name));
            const FIRST: &str = concat!("aclnn", stringify!($name), "GetWorkspaceSize");

            impl $name {
                fn phases() -> (&'static Function<FirstPhase>, &'static Function<SecondPhase>) {
                    // SAFETY: `cargo xtask check-headers` compares the prototypes with the vendor's.
                    static PHASES: (Function<FirstPhase>, Function<SecondPhase>) = unsafe {
                        (Function::new(Library::Operators, FIRST, FIRST), Function::new(Library::Operators, SECOND, FIRST))
                    };
                    (&PHASES.0, &PHASES.1)
                }

                /// Whether an op that could also be composed should call it.
                #[allow(dead_code, reason = "the simple operators have no substitute")]
                pub fn is_usable() -> bool {
                    !usage::prefers_composed() && $name::phases().0.is_present() && $name::phases().1.is_present()
                }

                /// Queues it.
                #[allow(clippy::too_many_arguments, reason = "they are the vendor's")]
                pub fn run(queue: Queue<'_>, $($given: <$given_kind as Kind>::Given<'_>),*) -> Result<()> {
                    $($(let $parameter = $fixed;)?)*
                    let (first, second) = $name::phases();
                    let plan = |descriptors: &mut _, (size, executor)| {
                        let (first, mut launch) = (first.get()?, Launch { descriptors, reads_16_bits: false });
                        $(let $parameter = <$kind>::describe($parameter, &mut launch)?;)*
                        if Class::$class != Class::Simple {
                            usage::note(SECOND, Class::$class == Class::Fused && launch.reads_16_bits);
                        }
                        // SAFETY: each argument is null where it may be, a plain value or a live descriptor.
                        Ok(unsafe { first($($parameter,)* size, executor) })
                    };
                    tracing::trace!(operator = SECOND);
                    // SAFETY: arrays lie within memory that follows this stream, and indices are in range.
                    unsafe { queue.stream.launch((FIRST, plan), second, |bytes| queue.workspace(bytes)) }
                }
            }
        };
    };
}

operators! {
    Simple {
        pub(crate) Cast(input: In, dtype: Type, out: Out);
        pub(crate) InplaceCopy(out: Out, input: In);
        pub(crate) InplaceFillScalar(out: Out, value: Scalar);
        pub(crate) InplaceMaskedFillScalar(out: Out, mask: In, value: Scalar);
        pub(crate) Arange(start: Scalar = Number::Integer(0), end: Scalar, step: Scalar = ONE, out: Out);

        pub Add(a: In, b: In, alpha: Scalar = ONE, out: Out);
        pub Sub(a: In, b: In, alpha: Scalar = ONE, out: Out);
        pub Mul(a: In, b: In, out: Out);
        pub(crate) Div(a: In, b: In, out: Out);
        pub(crate) InplaceAdd(out: Out, b: In, alpha: Scalar = ONE);
        pub(crate) InplaceMul(out: Out, b: In);
        pub(crate) Adds(a: In, b: Scalar, alpha: Scalar = ONE, out: Out);
        pub(crate) Muls(a: In, b: Scalar, out: Out);
        pub(crate) Minimum(a: In, b: In, out: Out);
        pub(crate) Maximum(a: In, b: In, out: Out);
        pub(crate) Exp(input: In, out: Out);
        pub(crate) Log(input: In, out: Out);
        pub(crate) Sqrt(input: In, out: Out);
        pub(crate) Tanh(input: In, out: Out);
        pub(crate) Sigmoid(input: In, out: Out);
        pub(crate) Abs(input: In, out: Out);
        pub(crate) Round(input: In, out: Out);

        pub(crate) EqTensor(a: In, b: In, out: Out);
        pub(crate) NeTensor(a: In, b: In, out: Out);
        pub(crate) GtTensor(a: In, b: In, out: Out);
        pub(crate) LogicalOr(a: In, b: In, out: Out);
        pub(crate) LogicalNot(input: In, out: Out);
        pub(crate) SWhere(condition: In, a: In, b: In, out: Out);

        pub(crate) ReduceSum(input: In, axes: Integers, keeps_axes: Bool = true, dtype: Type, out: Out);
        pub(crate) Amax(input: In, axes: Integers, keeps_axes: Bool = true, out: Out);
        pub(crate) Amin(input: In, axes: Integers, keeps_axes: Bool = true, out: Out);
        pub(crate) Cumsum(input: In, axis: Count, dtype: Type, out: Out);
        pub(crate) Sort(input: In, stable: Bool = true, axis: Count, descending: Bool, values: Out, places: Out);

        pub(crate) Gather(input: In, axis: Count, index: Index, out: Out);
        pub(crate) InplaceScatter(out: Out, axis: Count, index: Index, values: In, reduction: Int = 0);
        pub(crate) IndexSelect(input: In, axis: Count = 0, index: Index, out: Out);
        pub(crate) InplaceIndexCopy(out: Out, axis: Count = 0, index: Index, rows: In);
        pub(crate) IndexAdd(before: In, axis: Count = 0, index: Index, rows: In, alpha: Scalar = ONE, out: Out);

        pub Matmul(a: In, b: In, out: Out, precision: Byte = KEEP_DTYPE);
        pub Addmm(bias: In, a: In, b: In, beta: Scalar = ONE, alpha: Scalar = ONE, out: Out, precision: Byte = KEEP_DTYPE);
    }

    FusedProduct {
        // `ends` must not decrease.
        pub GroupedMatmulV4(
            x: InList, weight: InList, bias: NoList = (), scale: NoList = (), offset: NoList = (),
            antiquant_scale: NoList = (), antiquant_offset: NoList = (), per_token_scale: NoList = (),
            ends: VouchedIndex, activation_input: NoList = (), activation_scale: NoList = (),
            activation_offset: NoList = (), split_item: Int = 3, group_type: Int, group_list_type: Int = 0,
            activation: Int = 0, out: OutList, activation_out: NoList = (), scale_out: NoList = ()
        );
        pub GroupedMatmulAdd(
            x: In, upstream: In, ends: VouchedIndex, sums: Out, transposes_x: Bool = true,
            transposes_upstream: Bool = false, group_type: Int = 2
        );
    }

    Fused {
        // No label is ever ignored, since CANN 8.5 reads out of bounds at one.
        pub CrossEntropyLoss(
            logits: In, target: VouchedIndex, weight: NoTensor = (), reduction: Text = c"none",
            ignore_index: Int = -100, smoothing: Double = 0.0, z_scale: Double = 0.0, returns_z_loss: Bool = false,
            loss: Out, log_probs: Out, z_loss: Out, log_sum: Out
        );
        pub RmsNorm(x: In, gain: In, eps: Double, y: Out, factors: Out);
        pub RmsNormGrad(upstream: In, x: In, factors: In, gain: In, grad_x: Out, grad_gain: Out);
        pub LayerNorm(
            x: In, width: Integers, gain: In, bias: MaybeIn, eps: Double, y: Out, means: Out, factors: Out
        );
        pub LayerNormBackward(
            upstream: In, x: In, width: Integers, means: In, factors: In, gain: In, bias: NoTensor = (),
            wanted: Flags, grad_x: MaybeOut, grad_gain: MaybeOut, grad_bias: NoTensor = ()
        );
        pub RotaryPositionEmbedding(x: In, cos: In, sin: In, mode: Int, out: Out);
        pub SwiGlu(packed: In, axis: Count, out: Out);
        pub SwiGluGrad(upstream: In, packed: In, axis: Count, out: Out);
        pub Silu(input: In, out: Out);
        pub SiluBackward(upstream: In, input: In, out: Out);
        pub Gelu(input: In, out: Out);
        pub FlashAttentionScore(
            q: In, k: In, v: In, bias: NoTensor = (), drop_mask: NoTensor = (), padding_mask: NoTensor = (),
            hidden: MaybeIn, prefix: Null<aclIntArray> = (), scale: Double, keep: Double = 1.0,
            before: Int, after: Int, heads: Count, layout: Text = c"BSND", inner_precision: Int,
            sparse_mode: Int, maxima: Out, sums: Out, unused: Out, out: Out
        );
        pub FlashAttentionScoreGrad(
            q: In, k: In, v: In, upstream: In, bias: NoTensor = (), drop_mask: NoTensor = (),
            padding_mask: NoTensor = (), hidden: MaybeIn, maxima: In, sums: In, softmax: NoTensor = (), out: In,
            prefix: Null<aclIntArray> = (), scale: Double, keep: Double = 1.0, before: Int, after: Int,
            heads: Count, layout: Text = c"BSND", inner_precision: Int, sparse_mode: Int, grad_q: Out,
            grad_k: Out, grad_v: Out, unused: Out
        );
    }
}
