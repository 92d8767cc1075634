//! Running tasks on rayon's threads.
//!
//! A task's result must not depend on which thread runs it or on how many there are.

use parking_lot::Mutex;

/// Below this many elements' worth of work, waking a thread costs more than it saves.
const SMALLEST_SHARE: usize = 1 << 16;

/// The elements in one task: enough to hide the queue's lock, few enough to balance the threads.
pub const TASK_ELEMENTS: usize = 1 << 16;

/// How many threads are worth using for a job that costs as much as touching `elements`.
#[inline]
pub fn workers(elements: usize) -> usize {
    match elements / SMALLEST_SHARE {
        0 | 1 => 1,
        shares => shares.min(rayon::current_num_threads()),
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
    let queue = Mutex::new(tasks);
    let next = || queue.lock().next();
    spread(workers, scratch, &|scratch| {
        while let Some(task) = next() {
            run(scratch, task);
        }
    });
}

fn spread(workers: usize, scratch: &mut [f32], work: &(dyn Fn(&mut [f32]) + Sync)) {
    let share = scratch.len() / workers;
    rayon::in_place_scope(|scope| {
        let mut rest = scratch;
        for _ in 1..workers {
            let (own, others) = rest.split_at_mut(share);
            rest = others;
            scope.spawn(move |_| work(own));
        }
        work(rest);
    });
}
