//! The programs that are loaded on a card.

use std::{ffi::CStr, thread};

use backfuse_core::Result;
use cudarc::driver::{result, sys};
use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Gpu, Program, gpu::During};

/// They are never unloaded.
#[derive(Default)]
pub(crate) struct Functions {
    modules: RwLock<FxHashMap<Program, Module>>,
    /// Those whose siblings are loaded too.
    prepared: RwLock<FxHashSet<Program>>,
}

struct Module {
    raw: sys::CUmodule,
    entries: Vec<(&'static CStr, sys::CUfunction)>,
}

impl Gpu {
    /// Loads `program` and its `siblings`, which the same call runs at other token counts, so that a later step never
    /// waits for the compiler. They compile side by side, and only the first time that `program` is named.
    pub fn prepare(&self, program: &Program, siblings: impl FnOnce() -> Vec<Program>) -> Result<()> {
        if self.functions.prepared.read().contains(program) {
            return Ok(());
        }
        let mut missing = FxHashSet::from_iter(siblings().into_iter().chain([program.clone()]));
        missing.retain(|program| !self.functions.modules.read().contains_key(program));
        let arch = self.specs().arch;
        self.bind()?;
        thread::scope(|scope| {
            let compiling =
                Vec::from_iter(missing.iter().map(|it| (it, scope.spawn(move || it.compile(arch)))));
            compiling.into_iter().try_for_each(|(program, compiling)| {
                self.load(program, &compiling.join().expect("compiling does not panic")?).map(drop)
            })
        })?;
        self.functions.prepared.write().insert(program.clone());
        Ok(())
    }

    /// Every program that has been loaded.
    pub fn programs(&self) -> Vec<Program> {
        self.functions.modules.read().keys().cloned().collect()
    }

    pub(crate) fn function(
        &self,
        program: &Program,
        entry: &'static CStr,
        shared_memory: usize,
    ) -> Result<sys::CUfunction> {
        let loaded = self.functions.modules.read().get(program).map(|module| {
            (
                module.raw,
                module.entries.iter().find(|(name, _)| *name == entry).map(|&(_, function)| function),
            )
        });
        let raw = match loaded {
            Some((_, Some(function))) => return Ok(function),
            Some((raw, None)) => raw,
            None => self.load(program, &program.compile(self.specs().arch)?)?,
        };
        // SAFETY: the module is never unloaded.
        let function = unsafe {
            let function = result::module::get_function(raw, entry.into()).during("cuModuleGetFunction")?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            sys::cuFuncSetAttribute(function, limit, shared_memory as i32)
                .result()
                .during("cuFuncSetAttribute")?;
            function
        };
        self.functions.modules.write().get_mut(program).expect("loaded").entries.push((entry, function));
        Ok(function)
    }

    /// `cubin` must come from [`Program::compile`].
    fn load(&self, program: &Program, cubin: &[u8]) -> Result<sys::CUmodule> {
        // SAFETY: the cubin is NVRTC's own output, or has passed the cache's check.
        let raw = unsafe { result::module::load_data(cubin.as_ptr().cast()) }.during("cuModuleLoadData")?;
        let mut modules = self.functions.modules.write();
        Ok(modules.entry(program.clone()).or_insert(Module { raw, entries: Vec::new() }).raw)
    }
}
