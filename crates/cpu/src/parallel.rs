//! Running tasks on rayon's threads, or on those of a framework that calls us.
//!
//! A task's result must not depend on which thread runs it or on how many there are.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};

const LONGEST_SPIN: Duration = Duration::from_micros(200);

/// Below this many elements' worth of work, waking a thread costs more than it saves.
const SMALLEST_SHARE: usize = 1 << 16;

/// The elements in one task: enough to hide the queue's lock, few enough to balance the threads.
pub const TASK_ELEMENTS: usize = 1 << 16;

/// In f32 elements.
const CACHE_LINE: usize = 16;

/// Work that several threads run at once. It never unwinds.
pub type Work<'a> = &'a (dyn Fn() + Sync);

/// The threads that a caller wants its ops to run on.
#[derive(Clone, Copy)]
pub struct Team {
    /// The most, counting the calling one.
    pub size: usize,
    /// Runs work on up to this many threads, the calling one among them, and returns once all have ended. Without
    /// it, the others are rayon's.
    pub run: Option<fn(usize, Work<'_>)>,
}

thread_local! {
    static TEAM: Cell<Option<Team>> = const { Cell::new(None) };
}

impl Team {
    /// Has the ops that `body` calls on this thread run on the team.
    pub fn scope<T>(self, body: impl FnOnce() -> T) -> T {
        struct Leave(Option<Team>);
        impl Drop for Leave {
            fn drop(&mut self) {
                TEAM.set(self.0);
            }
        }
        let _leave = Leave(TEAM.replace(Some(self)));
        body()
    }
}

/// How many threads are worth using for a job that costs as much as touching `elements`.
#[inline]
pub fn workers(elements: usize) -> usize {
    match elements / SMALLEST_SHARE {
        0 | 1 => 1,
        shares => shares.min(TEAM.get().map_or_else(rayon::current_num_threads, |team| team.size.max(1))),
    }
}

/// The rows of `width` elements in one task.
#[inline]
pub fn rows_per_task(width: usize) -> usize {
    TASK_ELEMENTS.div_ceil(width.max(1))
}

/// Runs every task on up to `workers` threads, the calling one among them.
#[inline]
pub fn for_each<T>(workers: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
    for_each_with_scratch(workers, &mut [], tasks, |_, task| run(task));
}

/// As [`for_each`], lending each thread an equal share of `scratch`.
#[inline]
pub fn for_each_with_scratch<T>(
    workers: usize,
    scratch: &mut [f32],
    tasks: impl Iterator<Item = T> + Send,
    run: impl Fn(&mut [f32], T) + Sync,
) {
    if workers <= 1 {
        return tasks.for_each(|task| run(scratch, task));
    }
    let share = scratch.len() / workers;
    let (queue, shares) = (Mutex::new(tasks), Mutex::new(scratch));
    let next = || queue.lock().next();
    launch(workers, &|| {
        let scratch = shares.lock().split_off_mut(..share).expect("a share for each worker");
        while let Some(task) = next() {
            run(scratch, task);
        }
    });
}

/// Runs `work` on up to `workers` threads, the calling one among them, and passes a panic on.
fn launch(workers: usize, work: &(dyn Fn() + Sync)) {
    let (joined, panic) = (AtomicUsize::new(0), Mutex::new(None));
    let join = || {
        if joined.fetch_add(1, Ordering::Relaxed) < workers
            && let Err(cause) = catch_unwind(AssertUnwindSafe(work))
        {
            *panic.lock() = Some(cause);
        }
    };
    match TEAM.get() {
        // All of it, since OpenMP ends the threads that a smaller team leaves out.
        Some(Team { size, run: Some(run) }) => run(size, &join),
        _ => run_on_rayon(workers - 1, &join),
    }
    if let Some(panic) = panic.into_inner() {
        resume_unwind(panic);
    }
}

/// Runs `work` here, and on those of `helpers` threads that wake before it ends here.
///
/// A rayon scope would wait for sleeping helpers to wake. It would also run unrelated jobs meanwhile, which
/// would inherit this thread's locks and its `no_grad`.
fn run_on_rayon(helpers: usize, work: Work<'_>) {
    // SAFETY: helpers use `work` only under the read lock, and it is withdrawn under the write lock
    // before this function returns or unwinds.
    let offer = Arc::new(RwLock::new(Some(unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) })));
    let own = catch_unwind(AssertUnwindSafe(|| {
        for offer in std::iter::repeat_n(offer.clone(), helpers) {
            rayon::spawn(move || offer.read().iter().for_each(|work| work()));
        }
        work();
    }));
    // The last task usually ends sooner than a sleeping thread could be woken.
    let started = Instant::now();
    while offer.is_locked() && started.elapsed() < LONGEST_SPIN {
        std::hint::spin_loop();
    }
    *offer.write() = None;
    own.unwrap_or_else(|panic| resume_unwind(panic));
}

/// The scratch that [`carve`] needs for parts of these lengths.
pub fn scratch_len(lens: &[usize]) -> usize {
    lens.iter().map(|len| len.next_multiple_of(CACHE_LINE)).sum()
}

/// Cuts a thread's scratch into parts that each start a cache line.
pub fn carve<const N: usize>(mut scratch: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| {
        scratch.split_off_mut(..len.next_multiple_of(CACHE_LINE)).expect("scratch of `scratch_len`")
    })
}

/// Follows `tasks` if there are any, and is `None` for ever if not. For zipping outputs that may be unwanted.
pub fn if_wanted<T>(mut tasks: Option<impl Iterator<Item = T>>) -> impl Iterator<Item = Option<T>> {
    std::iter::from_fn(move || Some(tasks.as_mut().and_then(Iterator::next)))
}
