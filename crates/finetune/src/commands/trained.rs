//! The flags that pick a model to run, and its adapter.

use anyhow::Result;
use backfuse::{DType, Device};
use backfuse_finetune::{
    Source,
    model::{Lora, Model},
};

use super::Setup;

#[derive(clap::Args)]
pub struct Trained {
    /// A Hugging Face id or a folder
    #[arg(long, value_name = "ID|DIR")]
    model: String,
    /// A LoRA adapter in peft's format
    #[arg(long, value_name = "DIR")]
    adapter: Option<String>,
    /// f32, bf16 or f16
    #[arg(long, default_value = "f32")]
    pub dtype: DType,
    /// cpu, cuda[:N] or ascend[:N] [default: the first accelerator, or else cpu]
    #[arg(long)]
    device: Option<Device>,
}

impl Trained {
    pub(super) fn setup(&self) -> Result<Setup> {
        Setup::new(&self.model, self.device)
    }

    /// The adapter is read first, since the model takes longer.
    pub(super) fn load(&self, setup: &Setup) -> Result<Model> {
        let load = |adapter| Lora::load(&Source::new(adapter)?, &setup.config, self.dtype, setup.device);
        let lora = self.adapter.as_deref().map(load).transpose()?;
        let mut model = setup.load(self.dtype)?;
        model.lora = lora;
        Ok(model)
    }
}
