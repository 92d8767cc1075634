//! The devices that tests run on.

use backfuse::{Device, Result};

/// The one that `BACKFUSE_DEVICE` names, or else all that are present.
pub fn devices() -> Result<Vec<Device>> {
    if std::env::var_os("BACKFUSE_DEVICE").is_some() { Ok(vec![Device::auto()?]) } else { Device::all() }
}

/// Whether this is the imitation of CANN, which says so in its chip's name.
pub fn is_stand_in(device: Device) -> bool {
    device.describe().is_ok_and(|description| description.contains("stand-in"))
}
