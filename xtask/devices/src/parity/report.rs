//! What a run tells: a line for each op and dtype on the terminal, and every case in a file.

use std::{
    env, fs,
    io::{LineWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use backfuse::Device;
use backfuse_tests::is_stand_in;
use serde_json::{Value, json};

use super::{
    Options, Planned,
    verdict::{Outcome, Verdict},
};
use crate::headers::Findings;

pub struct Report<'a> {
    options: &'a Options,
    device: Device,
    /// Written as the run goes, so that an interrupted one leaves its report too.
    file: LineWriter<fs::File>,
    path: PathBuf,
    /// The variables that change what runs, as a shell would set them.
    settings: String,
    json: Value,
    outcomes: Vec<Outcome>,
    /// Whether something other than a case stands in the way of a pass.
    is_incomplete: bool,
}

impl<'a> Report<'a> {
    pub fn start(options: &'a Options, device: Device, description: String) -> Result<Report<'a>> {
        // A replay leaves alone the report that it came from.
        let name = format!(
            "parity-{}{}.txt",
            device.to_string().replace(':', "-"),
            if options.case.is_empty() { "" } else { "-replay" }
        );
        let path = options.report.clone().unwrap_or_else(|| PathBuf::from("target").join(name));
        let file = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::File::create(&path));
        let file = LineWriter::new(file.with_context(|| format!("writing {}", path.display()))?);
        let settings =
            ["BACKFUSE_CPU", "BACKFUSE_CUDA_PORTABLE", "BACKFUSE_ASCEND_COMPOSED", "BACKFUSE_ASCEND_BLOCK"];
        let setting = |name| {
            let value = env::var(name).ok().filter(|value| value.chars().all(char::is_alphanumeric))?;
            Some(format!("{name}={value} "))
        };
        let json = json!({
            "device": device.to_string(), "hardware": description, "stand_in": is_stand_in(device),
            "seed": options.seed, "cases": [],
        });
        let settings = settings.into_iter().filter_map(setting).collect();
        let mut report = Report {
            options,
            device,
            file,
            path,
            settings,
            json,
            outcomes: Vec::new(),
            is_incomplete: false,
        };
        if is_stand_in(device) {
            report.say(xtask::stand_in::NOTICE)?;
        }
        let (version, host) = (env!("CARGO_PKG_VERSION"), env::consts::ARCH);
        report
            .say(&format!("{device} ({description}), seed {}, backfuse {version} on {host}", options.seed))?;
        Ok(report)
    }

    /// Fails if a declaration disagrees with the installed headers.
    pub fn headers(&mut self, findings: Result<Findings>) -> Result<()> {
        let summary = match &findings {
            Ok(findings) => findings.to_string(),
            Err(error) => format!("not checked: {error:#}"),
        };
        self.say(&format!("headers: {summary}"))?;
        self.json["headers"] = summary.into();
        backfuse::ascend::findings().iter().try_for_each(|line| writeln!(self.file, "{line}"))?;
        self.is_incomplete = !findings.as_ref().map_or(is_stand_in(self.device), Findings::is_complete);
        let agrees = findings.map_or(true, |findings| findings.disagreements.is_empty());
        ensure!(
            agrees,
            "no case was run, since a declaration disagrees; the report is {}",
            self.path.display()
        );
        Ok(())
    }

    /// The cases of one op and dtype.
    pub fn add(&mut self, cases: &[Planned], verdicts: Vec<Verdict>) -> Result<()> {
        let is_npu = matches!(self.device, Device::Ascend(_));
        let row = |cells: [&str; 7]| {
            let [op, dtype, count, fused, error, bound, outcome] = cells;
            let fused = if is_npu { format!(" {fused:>5}") } else { String::new() };
            format!("{op:<16} {dtype:<6} {count:>5}{fused} {error:>12} {bound:>10}  {outcome}")
                .trim_end()
                .to_owned()
        };
        if self.outcomes.is_empty() {
            self.say(&row(["op", "dtype", "cases", "fused", "worst error", "its bound", ""]))?;
        }
        let worst = verdicts.iter().max_by(|a, b| a.ratio().total_cmp(&b.ratio())).expect("a case");
        let has = |outcome: &Outcome| verdicts.iter().any(|verdict| verdict.outcome == *outcome);
        let outcome = [Outcome::Failed, Outcome::Refused].into_iter().find(has).unwrap_or(Outcome::Passed);
        let fused = verdicts.iter().filter(|verdict| !verdict.fused.is_empty()).count();
        let (dtype, [error, bound]) = (
            cases[0].dtype.map_or("large".into(), |dtype| dtype.to_string()),
            worst.figures().map(|figure| format!("{figure:.2e}")),
        );
        let (count, fused) = (cases.len().to_string(), fused.to_string());
        self.say(&row([cases[0].op, &dtype, &count, &fused, &error, &bound, &outcome.to_string()]))?;
        cases.iter().zip(verdicts).try_for_each(|(case, verdict)| self.add_case(case, verdict, is_npu))
    }

    fn add_case(&mut self, case: &Planned, verdict: Verdict, is_npu: bool) -> Result<()> {
        let (Planned { op, number, trial, .. }, Options { seed, random, .. }) = (case, self.options);
        let large = if case.dtype.is_none() { " --large" } else { "" };
        let replay = format!(
            "{}cargo xtask run-parity --device {} --op {op} --seed {seed} --random {random}{large} --case {number}",
            self.settings, self.device
        );
        let route = is_npu.then(|| match &verdict.fused[..] {
            [] => "composed".to_owned(),
            fused => format!("fused ({})", fused.join(", ")),
        });
        let ([error, bound], Verdict { outcome, at, .. }) = (verdict.figures(), &verdict);
        let shown_route = route.as_ref().map_or(String::new(), |route| format!(", {route}"));
        let entry = format!(
            "  {outcome} {trial:?}\n    error {error:.2e}, bound {bound:.2e}{shown_route}: {at}\n    replay: {replay}"
        );
        match *outcome == Outcome::Passed && self.options.case.is_empty() {
            true => writeln!(self.file, "{entry}")?,
            false => self.say(&entry)?,
        }
        self.outcomes.push(*outcome);
        self.json["cases"].as_array_mut().expect("a list").push(json!({
            "op": op, "case": format!("{trial:?}"), "passed": *outcome == Outcome::Passed, "outcome": outcome,
            "error": verdict.error, "bound": verdict.bound, "at": at, "route": route, "replay": replay,
        }));
        Ok(())
    }

    /// Returns whether the device passed. `ended` is what came of giving it back.
    pub fn finish(mut self, ended: Result<()>) -> Result<bool> {
        if let Err(error) = &ended {
            self.say(&format!("FAILED to end cleanly: {error:#}"))?;
        }
        let [passed, failed, refused] = [Outcome::Passed, Outcome::Failed, Outcome::Refused]
            .map(|wanted| self.outcomes.iter().filter(|&&outcome| outcome == wanted).count());
        self.say(&format!("{passed} passed, {failed} failed, {refused} refused"))?;
        if self.is_incomplete {
            self.say("That is no pass, since not every declaration could be checked against the headers.")?;
        }
        println!("Every case is in {}", self.path.display());
        self.options.selection.write_json(&self.json)?;
        Ok(passed > 0 && failed + refused == 0 && !self.is_incomplete && ended.is_ok())
    }

    fn say(&mut self, line: &str) -> Result<()> {
        println!("{line}");
        writeln!(self.file, "{line}").with_context(|| format!("writing {}", self.path.display()))
    }
}
