//! The processes that train together under `mpirun`.

use std::{env, sync::Arc};

use anyhow::{Result, bail, ensure};
use backfuse::{
    Context, Device, Tensor,
    shard::{Collectives, Hccl, Nccl},
};
use xxhash_rust::xxh3::xxh3_64;

/// What Open MPI, MPICH's PMI and PMIx set in each process that they start.
const LAUNCHED: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMI_RANK", "PMIX_RANK"];

/// A process's number on its machine, from Open MPI, MPICH, MVAPICH and Slurm.
const LOCAL_RANK: [&str; 4] =
    ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"];

/// This process's place among all, which without `mpirun` is the only one.
///
/// A rank that fails must exit without [`Ranks::finish`], whereupon `mpirun` ends the others.
#[derive(Default)]
pub struct Ranks {
    world: Option<Arc<dyn Collectives>>,
    /// Kept until all have finished, since leaving a group abandons its collectives.
    group: Option<Arc<dyn Collectives>>,
    end: Option<Box<dyn FnOnce()>>,
}

impl Ranks {
    /// Starts MPI if a launcher started this process.
    pub fn start() -> Result<Ranks> {
        match LAUNCHED.into_iter().find(|name| env::var_os(name).is_some()) {
            None => Ok(Ranks::default()),
            #[cfg(feature = "mpi")]
            Some(_) => {
                let mpi = backfuse::shard::Mpi::start()?;
                Ok(Ranks { world: Some(mpi.clone()), group: None, end: Some(Box::new(move || mpi.finish())) })
            }
            #[cfg(not(feature = "mpi"))]
            Some(name) => bail!(
                "{name} is set, as under mpirun, but this build has no MPI, so each rank would train alone; \
                 install it with `--features mpi`"
            ),
        }
    }

    /// Whether this is the rank that writes and prints.
    pub fn is_first(&self) -> bool {
        self.world.as_ref().is_none_or(|world| world.rank() == 0)
    }

    /// The number of ranks.
    pub fn count(&self) -> usize {
        self.world.as_ref().map_or(1, |world| world.size())
    }

    /// The device that `name` or `BACKFUSE_DEVICE` gives, or else an accelerator if there is one. Unless the name has
    /// a number, each rank of a machine takes its own.
    pub fn device(&self, name: Option<&str>) -> Result<Option<Device>> {
        if self.world.is_none() {
            return Ok(name.map(str::parse).transpose()?);
        }
        let name = name.map(str::to_owned).or_else(|| env::var("BACKFUSE_DEVICE").ok());
        // Not `Device::auto`, with which every rank would take memory on the first card.
        let kind = match name {
            Some(name) if name.contains(':') => return Ok(Some(name.parse()?)),
            Some(name) => name.parse()?,
            None => Device::all()?.pop().unwrap_or(Device::Cpu),
        };
        let numbered = match kind {
            Device::Cuda(_) => Device::Cuda,
            Device::Ascend(_) => Device::Ascend,
            _ => return Ok(Some(kind)),
        };
        // A scheduler may show each rank its own device alone.
        if self.count() == 1 || !Device::all()?.contains(&numbered(1)) {
            return Ok(Some(numbered(0)));
        }
        match LOCAL_RANK.into_iter().find_map(|name| env::var(name).ok()?.parse().ok()) {
            Some(local_rank) => Ok(Some(numbered(local_rank))),
            None => {
                bail!("the launcher sets none of {LOCAL_RANK:?}, so give each rank a --device with a number")
            }
        }
    }

    /// The group over which tensors on `device` are summed.
    pub fn join(&mut self, device: Device) -> Result<Option<Arc<dyn Collectives>>> {
        let Some(world) = &self.world else { return Ok(None) };
        self.require_same(
            "kinds of device",
            device.to_string().trim_end_matches(|c: char| c.is_ascii_digit()),
        )?;
        self.group = Some(match device {
            Device::Cuda(_) => Arc::new(Nccl::alongside(device, &**world)?),
            Device::Ascend(_) => Arc::new(Hccl::alongside(device, &**world)?),
            _ => world.clone(),
        });
        Ok(self.group.clone())
    }

    /// Waits for every rank, and fails on all unless they give the same `text`.
    pub fn require_same(&self, what: &str, text: &str) -> Result<()> {
        let Some(world) = &self.world else { return Ok(()) };
        let own = xxh3_64(text.as_bytes()) as i64;
        let all = world
            .all_gather(&Context::current(Device::Cpu)?, &Tensor::from_slice(&[own], &[], Device::Cpu)?)?;
        ensure!(all.to_vec::<i64>()?.iter().all(|&other| other == own), "the ranks have different {what}");
        Ok(())
    }

    /// Waits for every rank to finish too.
    pub fn finish(self) {
        self.end.into_iter().for_each(|end| end());
    }
}
