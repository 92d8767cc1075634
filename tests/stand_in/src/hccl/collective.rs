//! The collectives, which run when their stream gets to them.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};

use super::{COMMUNICATORS, PARAMETER, translate};
use crate::call::call;
use crate::error::{Error, Result, Status, require, rule};
use crate::handle::Handle;
use crate::op::DType;
use crate::runtime::memory::device_region;
use crate::runtime::stream::Stream;

/// What all ranks must agree on.
#[derive(Clone, Copy, Debug)]
struct Request {
    count: usize,
    dtype: DType,
    /// `None` gathers.
    reduction: Option<Reduction>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reduction {
    Sum,
    Product,
    Max,
    Min,
}

fn dtype_of(code: i32) -> Result<DType> {
    Ok(match code {
        0 => DType::I8,
        1 => DType::I16,
        2 => DType::I32,
        3 => DType::F16,
        4 => DType::F32,
        5 => DType::I64,
        7 => DType::U8,
        11 => DType::BF16,
        _ => return Err(Error::misuse(PARAMETER, format!("HcclDataType {code} is not imitated"))),
    })
}

fn reduction_of(code: i32, dtype: DType) -> Result<Reduction> {
    rule!((0..4).contains(&code), "there is no HcclReduceOp {code}");
    let reduction = [Reduction::Sum, Reduction::Product, Reduction::Max, Reduction::Min][code as usize];
    let is_16_bit_product = reduction == Reduction::Product && matches!(dtype, DType::BF16 | DType::I16);
    rule!(dtype != DType::U8 && !is_16_bit_product, "there is no {reduction:?} of {dtype:?}");
    Ok(reduction)
}

fn fold<T: Pod>(total: &mut [u8], part: &[u8], combine: impl Fn(T, T) -> T) {
    for (total, part) in total.chunks_exact_mut(size_of::<T>()).zip(part.chunks_exact(size_of::<T>())) {
        total.copy_from_slice(bytes_of(&combine(pod_read_unaligned(total), pod_read_unaligned(part))));
    }
}

/// Combines in the dtype itself, so 16-bit sums are rounded at every step.
fn reduce(total: &mut [u8], part: &[u8], dtype: DType, reduction: Reduction) {
    macro_rules! by_dtype {
        ($($dtype:pat => $type:ty: $add:ident, $multiply:ident;)+) => {
            match dtype {
                $($dtype => match reduction {
                    Reduction::Sum => fold(total, part, |a: $type, b| a.$add(b)),
                    Reduction::Product => fold(total, part, |a: $type, b| a.$multiply(b)),
                    Reduction::Max => fold(total, part, <$type>::max),
                    Reduction::Min => fold(total, part, <$type>::min),
                },)+
            }
        };
    }
    use std::ops::{Add, Mul};
    by_dtype! {
        DType::F32 => f32: add, mul;
        DType::F16 => f16: add, mul;
        DType::BF16 => bf16: add, mul;
        DType::I64 => i64: wrapping_add, wrapping_mul;
        DType::I32 => i32: wrapping_add, wrapping_mul;
        DType::I16 => i16: wrapping_add, wrapping_mul;
        DType::I8 | DType::U8 | DType::Bool => i8: wrapping_add, wrapping_mul;
    }
}

fn submit(
    name: &'static str,
    request: Request,
    [send, receive]: [usize; 2],
    comm: Handle,
    stream: Handle,
) -> Result {
    let Request { count, dtype, reduction } = request;
    let (stream, communicator) = (Stream::current(stream)?, COMMUNICATORS.get(comm)?);
    let meeting = communicator.meeting;
    rule!(communicator.device == stream.device, "the communicator is that of device {}", communicator.device);
    if count == 0 {
        return Ok(());
    }
    rule!((send | receive).is_multiple_of(dtype.size()), "a buffer is not aligned to {dtype:?}");
    let size = count.saturating_mul(dtype.size());
    let parts = if reduction.is_some() { 1 } else { meeting.ranks as usize };
    let (send, receive) = (device_region(send, size)?, device_region(receive, size.saturating_mul(parts))?);
    rule!(!send.overlaps(&receive), "the buffers to send and to receive overlap");

    let (round, blocks) = (meeting.next_round(), [send.block.clone(), receive.block.clone()]);
    let work = move || {
        let heading = format!("{request:?}\n").into_bytes();
        let mut result = Vec::new();
        for (rank, message) in
            meeting.exchange(round, &[&heading[..], &send.read()].concat())?.iter().enumerate()
        {
            let theirs = String::from_utf8_lossy(message.split(|&byte| byte == b'\n').next().unwrap_or(&[]));
            require!(
                message.starts_with(&heading),
                "ranks disagree: {request:?} here, {theirs} on rank {rank}"
            );
            match reduction {
                Some(reduction) if rank > 0 => {
                    reduce(&mut result, &message[heading.len()..], dtype, reduction)
                }
                _ => result.extend_from_slice(&message[heading.len()..]),
            }
        }
        receive.write(&result);
        Ok(())
    };
    stream.submit(name, &blocks, work).map(drop)
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclAllReduce(
    send: usize,
    receive: usize,
    count: u64,
    dtype: i32,
    op: i32,
    comm: Handle,
    stream: Handle,
) -> Status {
    translate(call("HcclAllReduce", || {
        let dtype = dtype_of(dtype)?;
        let request = Request { count: count as usize, dtype, reduction: Some(reduction_of(op, dtype)?) };
        submit("HcclAllReduce", request, [send, receive], comm, stream)
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclAllGather(
    send: usize,
    receive: usize,
    count: u64,
    dtype: i32,
    comm: Handle,
    stream: Handle,
) -> Status {
    translate(call("HcclAllGather", || {
        let request = Request { count: count as usize, dtype: dtype_of(dtype)?, reduction: None };
        submit("HcclAllGather", request, [send, receive], comm, stream)
    }))
}
