//! Ranks that are threads of this process, so that several shards can run on one device.

use std::sync::{
    Arc, Mutex,
    mpsc::{Receiver, Sender, channel},
};

use backfuse::{Context, DType, Error, Result, Tensor, ops::elementwise, shard::Collectives};

/// One rank. Dropping it makes the others' collectives fail, where they would otherwise wait for ever.
pub struct Threads {
    rank: usize,
    outboxes: Vec<Sender<Tensor>>,
    inboxes: Mutex<Vec<Receiver<Tensor>>>,
}

impl Threads {
    /// The ranks of a new group.
    pub fn group(size: usize) -> Vec<Arc<Threads>> {
        let mut inboxes = Vec::from_iter((0..size).map(|_| Vec::new()));
        let mut connect = |inboxes_of: usize| {
            let (sender, receiver) = channel();
            inboxes[inboxes_of].push(receiver);
            sender
        };
        let outboxes = Vec::from_iter((0..size).map(|_| (0..size).map(&mut connect).collect()));
        let rank =
            |(rank, (outboxes, inboxes))| Arc::new(Threads { rank, outboxes, inboxes: Mutex::new(inboxes) });
        outboxes.into_iter().zip(inboxes).enumerate().map(rank).collect()
    }
}

impl Collectives for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.outboxes.len()
    }

    fn all_gather(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        let own = elementwise::cast(ctx, own, own.dtype())?.view(&[&[1], own.shape()].concat())?;
        self.outboxes.iter().for_each(|outbox| drop(outbox.send(own.clone())));
        let parts =
            self.inboxes.lock().expect("no panic").iter().map(Receiver::recv).collect::<Result<Vec<_>, _>>();
        let parts = parts.map_err(|_| Error::unavailable("a rank", "it has ended"))?;
        elementwise::concat(ctx, &Vec::from_iter(&parts), 0)
    }

    fn all_reduce(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        elementwise::sum_to(ctx, &self.all_gather(ctx, own)?, own.shape(), DType::F32)
    }
}

/// `work` for all items at once, each on a thread of its own.
pub fn on_each<T: Send, U: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> U + Sync) -> Vec<U> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(|thread| thread.join().expect("a rank panicked")).collect()
    })
}
