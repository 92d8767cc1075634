//! The two phases of an operator, and the executor that passes between them.

use std::sync::Arc;

use super::Tensor;
use super::argument::Uses;
use super::descriptor::DESCRIPTORS;
use crate::call::{call, injected, output, release, report};
use crate::control::SETTINGS;
use crate::error::{Result, Status, require, rule};
use crate::handle::{Handle, Table};
use crate::runtime::block::{Block, GARBAGE};
use crate::runtime::device::current_device;
use crate::runtime::memory::{check_on_device, device_region};
use crate::runtime::stream::Stream;

/// Small, since every run scribbles on it.
const USUAL_WORKSPACE: usize = 1024;
const WORKSPACE_ALIGNMENT: usize = 32;

pub static EXECUTORS: Table<Executor> = Table::new("executor");

/// Exports both phases of each operator, as `plan` and `launch` in a module of its name.
///
/// The parameters are those of C, without the last two. The body is the first phase and returns a [`Kernel`].
macro_rules! operator {
    ($($(#[$attribute:meta])* fn $name:ident($($parameter:ident: $type:ty),+ $(,)?) $body:block)+) => {$(
        $(#[$attribute])*
        pub mod $name {
            use super::*;
            use $crate::op::argument::Argument;

            #[unsafe(export_name = concat!(stringify!($name), "GetWorkspaceSize"))]
            pub unsafe extern "C" fn plan(
                $($parameter: <$type as Argument>::Raw,)+
                workspace_size: Option<&mut u64>,
                executor: Option<&mut usize>,
            ) -> i32 {
                let export = concat!(stringify!($name), "GetWorkspaceSize");
                $crate::op::executor::plan(export, stringify!($name), workspace_size, executor, |uses| {
                    // SAFETY: the C caller vouches for its strings.
                    $(let $parameter = unsafe { <$type as Argument>::take($parameter, stringify!($parameter), uses) }?;)+
                    $body
                })
            }

            #[unsafe(export_name = stringify!($name))]
            pub extern "C" fn launch(workspace: usize, size: u64, executor: usize, stream: usize) -> i32 {
                $crate::op::executor::launch(stringify!($name), workspace, size as usize, executor, stream)
            }
        }
    )+};
}

pub(crate) use operator;

/// What an operator does on the device, and the workspace that it asks for.
pub struct Kernel {
    run: Arc<dyn Fn() -> Result + Send + Sync>,
    workspace: usize,
    copies_strided_tensors: bool,
}

/// `run` is called when the stream gets there. An error from it is a device fault.
pub fn kernel(run: impl Fn() -> Result + Send + Sync + 'static) -> Kernel {
    Kernel { run: Arc::new(run), workspace: USUAL_WORKSPACE, copies_strided_tensors: true }
}

impl Kernel {
    /// Asks for `bytes` of workspace besides the hidden copies, in place of the usual amount.
    pub fn workspace(self, bytes: usize) -> Self {
        Self { workspace: bytes, ..self }
    }

    /// Asks for no hidden copies of strided tensors.
    pub fn handles_strides(self) -> Self {
        Self { copies_strided_tensors: false, ..self }
    }
}

#[derive(Clone)]
pub struct Executor {
    operator: &'static str,
    device: usize,
    run: Arc<dyn Fn() -> Result + Send + Sync>,
    workspace: usize,
    descriptors: Vec<Handle>,
    blocks: Vec<Arc<Block>>,
    is_repeatable: bool,
}

/// Our kernels read everything before they write, which would hide this race of a real one.
fn refuse_partial_overlap(out: &Tensor, other: &Tensor) -> Result {
    if let (Some(written), Some(used)) = (out.region(), other.region())
        && written.overlaps(&used)
        && out.is_contiguous()
        && other.is_contiguous()
    {
        require!(written.range == used.range, "{} partly overlaps {}", out.name, other.name);
    }
    Ok(())
}

pub fn plan(
    export: &'static str,
    operator: &'static str,
    workspace_size: Option<&mut u64>,
    executor: Option<&mut Handle>,
    check: impl FnOnce(&mut Uses) -> Result<Kernel>,
) -> Status {
    call(export, || {
        if SETTINGS.crash_in == operator {
            std::process::abort();
        }
        let (workspace_size, executor, device) =
            (output(workspace_size)?, output(executor)?, current_device()?);
        let mut uses = Uses::default();
        let Kernel { run, mut workspace, copies_strided_tensors } = check(&mut uses)?;
        let mut blocks: Vec<Arc<Block>> = Vec::new();
        for tensor in uses.inputs.iter().chain(&uses.outputs) {
            uses.outputs.iter().try_for_each(|out| refuse_partial_overlap(out, tensor))?;
            if copies_strided_tensors && !tensor.is_contiguous() {
                workspace += (tensor.numel() * tensor.dtype().size()).next_multiple_of(512);
            }
            if let Some(region) = tensor.region() {
                check_on_device(&region.block, device)?;
                blocks.push(region.block);
            }
        }
        blocks.dedup_by_key(|block| block.address);
        *workspace_size = workspace as u64;
        let descriptors = uses.descriptors;
        *executor = EXECUTORS.insert(Executor {
            operator,
            device,
            run,
            workspace,
            descriptors,
            blocks,
            is_repeatable: false,
        });
        Ok(())
    })
}

pub fn launch(
    operator: &'static str,
    workspace: usize,
    size: usize,
    handle: Handle,
    stream: Handle,
) -> Status {
    report(operator, || {
        let injected = injected(operator);
        let repeatable =
            EXECUTORS.with(handle, |executor| executor.is_repeatable.then(|| executor.clone()))?;
        let executor = repeatable.map_or_else(|| EXECUTORS.remove(handle), Ok)?;
        injected?;

        let stream = Stream::current(stream)?;
        rule!(executor.operator == operator, "the executor is that of {}", executor.operator);
        rule!(executor.device == stream.device, "the executor is that of device {}", executor.device);
        let described = executor.descriptors.iter().all(|&handle| DESCRIPTORS.with(handle, |_| ()).is_ok());
        rule!(described, "a descriptor was destroyed between the two phases");
        rule!(size >= executor.workspace, "a workspace of {size} bytes is less than {}", executor.workspace);
        rule!(workspace.is_multiple_of(WORKSPACE_ALIGNMENT), "the workspace is not aligned to 32 bytes");
        let scratch = (size > 0).then(|| device_region(workspace, size)).transpose()?;
        let scratch = scratch.map(|region| region.first(executor.workspace));
        let scratch_block = scratch.as_ref().map(|region| region.block.clone());

        let (run, faults) = (executor.run, SETTINGS.fault_in == operator);
        let work = move || {
            require!(!faults, "injected fault");
            // Before and after, so that neither an input nor an output survives in the workspace.
            let scribble = || scratch.iter().for_each(|region| region.fill(GARBAGE));
            scribble();
            run().map(|()| scribble())
        };
        stream.submit(operator, executor.blocks.iter().chain(&scratch_block), work).map(drop)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclSetAclOpExecutorRepeatable(handle: Handle) -> Status {
    call("aclSetAclOpExecutorRepeatable", || EXECUTORS.with(handle, |executor| executor.is_repeatable = true))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclDestroyAclOpExecutor(handle: Handle) -> Status {
    release("aclDestroyAclOpExecutor", || {
        rule!(EXECUTORS.remove(handle)?.is_repeatable, "only a repeatable executor may be destroyed");
        Ok(())
    })
}
