//! Whether the machine has the memory for a request. Linux grants almost any, and kills the process once too many
//! pages have been touched.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use backfuse_core::{Error, Result};

/// The system is asked once for every so many bytes, which take far longer to fault in. As much is left free.
const STEP: usize = 32 << 20;

/// For each version of control groups: its mount, its limit's file, and its count of the pages that cannot be dropped.
const GROUPS: [(&str, &str, &str); 2] = [
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
];

/// Fails unless the process can touch `bytes` of fresh memory, beside all that buffers hold.
pub fn require_room(bytes: usize) -> Result<()> {
    static UNCHECKED: AtomicUsize = AtomicUsize::new(0);
    if UNCHECKED.fetch_add(bytes.min(STEP), Relaxed).saturating_add(bytes) < STEP {
        return Ok(());
    }
    let (usage, overcommits) =
        (crate::usage(), std::env::var_os("BACKFUSE_OVERCOMMIT").is_some_and(|on| on == "1"));
    let room = || room(usage.live + usage.idle, |path| fs::read_to_string(path).ok());
    if !overcommits && room().is_some_and(|room| room < bytes.saturating_add(STEP)) {
        return Err(out_of_memory(bytes));
    }
    UNCHECKED.store(0, Relaxed);
    Ok(())
}

/// As `Vec::with_capacity`, which would abort the process where this fails.
pub fn try_vec<T>(capacity: usize) -> Result<Vec<T>> {
    let (mut values, bytes) = (Vec::new(), capacity.saturating_mul(size_of::<T>()));
    values.try_reserve_exact(capacity).map_err(|_| out_of_memory(bytes))?;
    require_room(bytes).map(|()| values)
}

pub(crate) fn out_of_memory(bytes: usize) -> Error {
    Error::OutOfMemory { device: "cpu".into(), bytes }
}

/// What is left once all the `held` bytes have been touched. `None` if the system does not say.
fn room(held: usize, read: impl Fn(&Path) -> Option<String>) -> Option<usize> {
    let [machine, process, groups] = ["/proc/meminfo", "/proc/self/status", "/proc/self/cgroup"]
        .map(|path| read(path.as_ref()).unwrap_or_default());
    let kib = |text: &str, name: &str| field(text, name).map(|count| count << 10);
    let mut free = kib(&machine, "MemAvailable:")?;
    // A line reads `4:memory:/a/b` in the first version, and `0::/a/b` in the second.
    for ((mount, limit, used), kind) in GROUPS.into_iter().zip(["::", ":memory:"]) {
        let own = groups
            .lines()
            .find_map(|line| line.split_once(kind))
            .map(|(_, path)| path.trim_start_matches('/'));
        for group in own.into_iter().flat_map(|own| Path::new(own).ancestors()) {
            let read = |file| read(&Path::new(mount).join(group).join(file));
            let left = || {
                let limit: usize = read(limit)?.trim().parse().ok()?;
                Some(limit.saturating_sub(field(&read("memory.stat")?, used)?))
            };
            free = free.min(left().unwrap_or(usize::MAX));
        }
    }
    let touched =
        kib(&process, "RssAnon:").map_or(held, |resident| resident + kib(&process, "VmSwap:").unwrap_or(0));
    Some((free + kib(&machine, "SwapFree:").unwrap_or(0)).saturating_sub(held.saturating_sub(touched)))
}

/// The number after the word that starts a line.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use backfuse_core::pool::Mode;

    use super::*;
    use crate::Buffer;

    #[test]
    fn the_tightest_limit_counts_and_so_do_pages_that_are_not_yet_touched() {
        let room_with = |held, files: &[(&str, &str)]| {
            let common = [
                ("/proc/meminfo", "MemTotal: 90 kB\nMemAvailable:   8 kB\nSwapFree: 1 kB"),
                ("/proc/self/status", "RssAnon:\t2 kB\nVmSwap:\t1 kB"),
                ("/proc/self/cgroup", "4:memory:/old\n0::/pod/job"),
            ];
            let all = [files, &common].concat();
            room(held, |path| all.iter().find(|(name, _)| path == *name).map(|(_, text)| text.to_string()))
        };
        assert_eq!([3072, 4096, 1 << 20].map(|held| room_with(held, &[])), [9216, 8192, 0].map(Some));
        let second_version = [
            ("/sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("/sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("/sys/fs/cgroup/pod/memory.stat", "anon_thp 0\nanon 3000\nfile 2000"),
        ];
        assert_eq!(room_with(0, &second_version), Some(2000 + 1024));
        // In a container, its own group is the mount's root.
        let first_version = [
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("/sys/fs/cgroup/memory/memory.stat", "rss 0\ntotal_rss 3000"),
        ];
        assert_eq!(room_with(0, &first_version), Some(1000 + 1024));
        assert_eq!(room_with(0, &[("/proc/meminfo", "")]), None);
    }

    /// No page is touched, so this takes no memory.
    #[test]
    #[cfg(target_os = "linux")]
    fn buffers_that_each_fit_cannot_add_up_to_more_than_the_machine_has() {
        Mode::Reuse.select();
        let machine = fs::read_to_string("/proc/meminfo").unwrap();
        let all = (field(&machine, "MemTotal:").unwrap() + field(&machine, "SwapTotal:").unwrap()) << 10;
        let buffers = (0..65).map(|_| Buffer::new(all / 64)).collect::<Result<Vec<_>>>();
        assert!(matches!(buffers, Err(Error::OutOfMemory { .. })));
        assert!(try_vec::<u64>(all).is_err() && Buffer::new(2 * STEP).is_ok());
    }
}
