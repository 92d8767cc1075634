//! Training under `mpirun`.

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_start_under_a_launcher() {
    let folder = crate::tiny::workspace();
    for name in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"] {
        let error = crate::outcome(crate::command(folder.path(), &[], crate::resume::START).env(name, "2"))
            .unwrap_err();
        assert!(error.contains("--features mpi") && !folder.path().join("runs").exists(), "{error}");
    }
}

#[cfg(feature = "mpi")]
mod with_mpi {
    use backfuse::Device;

    use crate::{
        assert_close, backfuse, command, logged, logged_losses, outcome,
        resume::{START, start_endless, stop},
        tiny,
    };

    /// A job that ran into the time limit would end with a status that fails the test.
    const TWO_RANKS: [&str; 7] =
        ["mpirun", "--allow-run-as-root", "--oversubscribe", "--timeout", "300", "-n", "2"];

    #[test]
    fn two_ranks_match_one_at_twice_the_batch() {
        let workspace = tiny::workspace_of(&tiny::config_of("qwen3_moe"));
        let folder = workspace.path();
        let start = "finetune --model model --data text.txt --dtype f32 --seq-len 32 --lr 1e-2 --steps 4 --hold-out 0.05 --eval-every 3";
        backfuse(folder, &format!("{start} --device cpu --batch 4 --out one")).unwrap();
        for device in backfuse_tests::devices().unwrap() {
            let kind = match device {
                Device::Cpu => "cpu",
                Device::Cuda(1) => "cuda",
                Device::Ascend(1) => "ascend",
                _ => continue,
            };
            let args = format!("{start} --device {kind} --batch 2 --save-every 0s --out {kind}");
            let printed = outcome(&mut command(folder, &TWO_RANKS, &args)).unwrap();
            assert_eq!(printed.lines().count(), 1, "{printed}");
            for key in ["loss", "grad_norm", "eval_loss"] {
                assert_close(&logged(&folder.join(kind), key), &logged(&folder.join("one"), key), 1e-4);
            }
        }
    }

    #[test]
    fn ranks_stop_together_and_resume_in_any_number() {
        let workspace = tiny::workspace();
        let (folder, run) = (workspace.path(), workspace.path().join("run"));
        let stopped = stop(start_endless(folder, &TWO_RANKS, "run"), "USR1", &run);
        let resume = |more: usize| format!("finetune --resume --out run --steps {}", stopped + more);
        outcome(&mut command(folder, &TWO_RANKS, &resume(2))).unwrap();
        assert!(backfuse(folder, &resume(4)).unwrap_err().contains("--accumulate"));
        backfuse(folder, &format!("{} --accumulate 2", resume(4))).unwrap();
        backfuse(folder, &format!("{START} --dtype f32 --accumulate 2 --steps {} --out one", stopped + 4))
            .unwrap();
        assert_close(&logged_losses(&run), &logged_losses(&folder.join("one")), 1e-4);
    }

    #[test]
    fn a_failure_on_one_rank_ends_all() {
        // Only the first rank makes the folder, while the other is in its first step.
        let args = format!("{START} --out text.txt/run");
        let error = outcome(&mut command(tiny::workspace().path(), &TWO_RANKS, &args)).unwrap_err();
        assert!(error.contains("starting a run in text.txt/run"), "{error}");
    }
}
