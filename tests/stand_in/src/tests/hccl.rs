use super::*;
use crate::hccl::collective::*;
use crate::hccl::*;

const FP32: i32 = 4;
const SUM: i32 = 0;

struct Rank {
    index: usize,
    comm: usize,
    stream: usize,
    send: usize,
    receive: usize,
}

impl Rank {
    fn sum(&self, count: u64) -> Status {
        HcclAllReduce(self.send, self.receive, count, FP32, SUM, self.comm, self.stream)
    }
}

/// Runs a thread on each device, and checks that their folder is gone afterwards.
fn on_devices(devices: [i32; 2], body: impl Fn(usize, &RootInfo) + Sync) {
    let _rig = Rig::new();
    let mut info = [0; _];
    ok(HcclGetRootInfo(Some(&mut info)));
    std::thread::scope(|scope| {
        for (index, device) in devices.into_iter().enumerate() {
            let (body, info) = (&body, &info);
            scope.spawn(move || {
                ok(aclrtSetDevice(device));
                body(index, info);
                ok(aclrtResetDevice(device));
            });
        }
    });
    assert!(!std::path::Path::new(text(info.as_ptr().cast()).split_once(':').unwrap().1).exists());
}

fn two_ranks(body: impl Fn(&Rank) + Sync) {
    on_devices([0, 1], |index, info| {
        let comm = made(|comm| HcclCommInitRootInfo(2, Some(info), index as u32, comm));
        let [send, receive] = [(); 2].map(|()| made(|pointer| aclrtMalloc(pointer, 16, 0)));
        let stream = made(|stream| aclrtCreateStream(stream));
        upload(send, &[1.0, 10.0].map(|x: f32| x + index as f32));
        body(&Rank { index, comm, stream, send, receive });
        assert_eq!(
            [HcclCommDestroy(comm), aclrtDestroyStream(stream), aclrtFree(send), aclrtFree(receive)],
            [0; 4]
        );
    });
}

#[test]
fn ranks_reduce_and_gather_when_their_streams_run() {
    two_ranks(|rank| {
        ok(rank.sum(2));
        assert!(download::<f32, 1>(rank.receive)[0].is_nan());
        ok(aclrtSynchronizeStream(rank.stream));
        assert_eq!(download::<f32, 2>(rank.receive), [3.0, 21.0]);
        ok(HcclAllGather(rank.send, rank.receive, 2, FP32, rank.comm, rank.stream));
        ok(aclrtSynchronizeStream(rank.stream));
        assert_eq!(download::<f32, 4>(rank.receive), [1.0, 10.0, 2.0, 11.0]);
    });
}

#[test]
fn ranks_that_disagree_fault() {
    two_ranks(|rank| {
        ok(rank.sum(1 + rank.index as u64));
        assert!(outcome(aclrtSynchronizeStream(rank.stream)).unwrap_err().message.contains("disagree"));
    });
}

#[test]
fn misuse_is_caught_and_a_rank_that_left_is_noticed() {
    two_ranks(|rank| {
        if rank.index == 0 {
            misuse(HcclAllReduce(rank.send, rank.send, 1, FP32, SUM, rank.comm, rank.stream), "overlap");
            misuse(rank.sum(5), "overrun");
            ok(rank.sum(1));
            misuse(HcclCommDestroy(rank.comm), "is queued");
            assert!(outcome(aclrtSynchronizeStream(rank.stream)).unwrap_err().message.contains("has left"));
        }
    });
}

#[test]
fn two_ranks_cannot_share_a_device() {
    on_devices([0, 0], |index, info| {
        assert_eq!(HcclCommInitRootInfo(2, Some(info), index as u32, Some(&mut 0)), PARAMETER);
    });
}
