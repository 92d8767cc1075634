//! Judging cases in other processes, which are replaced when they fail.

use std::{
    env,
    io::{BufRead, BufReader, Read, Write, stdin},
    process::{Child, ChildStdout, Command, Stdio},
    sync::Mutex,
};

use anyhow::{Context, Result, bail, ensure};

use super::{
    Planned,
    verdict::{Outcome, Verdict},
};

/// Each takes a context's worth of the device's memory.
pub const MOST: usize = 2;

/// Starts an answer, since CANN may print too.
const MARK: &str = "verdict: ";

/// The worker's side: a verdict for each index, until the input ends.
pub fn serve(judge: impl Fn(usize) -> Verdict) -> Result<()> {
    for line in stdin().lines() {
        println!("{MARK}{}", serde_json::to_string(&judge(line?.parse()?))?);
    }
    Ok(backfuse::ascend::shutdown()?)
}

/// The idle ones.
#[derive(Default)]
pub struct Workers(Mutex<Vec<Worker>>);

impl Workers {
    pub fn ask(&self, case: &Planned) -> Verdict {
        let (idle, is_large) = (|| self.0.lock().expect("nothing panics under it"), case.dtype.is_none());
        let ask = || -> Result<Verdict> {
            if is_large {
                // It needs the memory that their pools hold.
                idle().drain(..).try_for_each(Worker::finish)?;
            }
            let worker = idle().pop();
            let mut worker = worker.map_or_else(Worker::start, Ok)?;
            let verdict = worker.ask(case.index)?;
            if verdict.outcome != Outcome::Failed {
                idle().push(worker);
            }
            Ok(verdict)
        };
        ask().unwrap_or_else(|error| Verdict::failure(format_args!("{error:#}")))
    }

    /// Fails if one could not give its device back.
    pub fn finish(self) -> Result<()> {
        self.0.into_inner().expect("nothing panics under it").into_iter().try_for_each(Worker::finish)
    }
}

struct Worker {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    fn start() -> Result<Worker> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).arg("--serve").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().context("starting a process for the case")?;
        Ok(Worker { answers: BufReader::new(process.stdout.take().expect("a pipe")), process })
    }

    fn ask(&mut self, index: usize) -> Result<Verdict> {
        // If it has ended, that shows below.
        let _ = writeln!(self.process.stdin.as_mut().expect("a pipe"), "{index}");
        for line in self.answers.by_ref().split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            match line.split_once(MARK) {
                Some((_, verdict)) => return Ok(serde_json::from_str(verdict)?),
                None => eprintln!("{line}"),
            }
        }
        bail!("its process ended with {}", self.process.wait()?)
    }

    fn finish(mut self) -> Result<()> {
        drop(self.process.stdin.take());
        std::io::copy(&mut self.answers, &mut std::io::stderr())?;
        let status = self.process.wait()?;
        ensure!(status.success(), "a process that ran cases ended with {status}");
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A device that has faulted may never finish an orderly exit.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
